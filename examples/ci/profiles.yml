# Copy this to .github/workflows/. It expects the profiles in clusters/ and check-profiles.sh in ci/.
name: Cluster profiles
on:
  pull_request:
    paths: ["clusters/**"]
permissions:
  contents: read
  pull-requests: write
jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - uses: actions/setup-node@v4
        with: {node-version: 22}
      # Set the repository's variable GPUYARD_SOURCE to a wheel's path, or to git+URL@COMMIT.
      - run: pip install "$SOURCE" cfn-lint
        env: {SOURCE: "${{ vars.GPUYARD_SOURCE }}"}
      - run: ci/check-profiles.sh "origin/$GITHUB_BASE_REF" 500 clusters/*.yaml > cost.md
      - name: Show the prices, also when they are over the limit
        if: ${{ !cancelled() }}
        run: |
          [ -s cost.md ] || exit 0
          cat cost.md >> "$GITHUB_STEP_SUMMARY"
          # A pull request from a fork may not comment.
          gh pr comment "$NUMBER" --body-file cost.md --edit-last --create-if-none || true
        env: {GH_TOKEN: "${{ github.token }}", NUMBER: "${{ github.event.number }}"}
