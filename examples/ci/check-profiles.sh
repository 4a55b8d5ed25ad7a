#!/usr/bin/env bash
# check-profiles.sh BASE_COMMIT USD_PER_HOUR PROFILE...
# Validates, synthesizes, lints and prices each profile, with no AWS credentials. Prints the prices as Markdown.
# It takes up to 100 profiles with different names. Call it once for each region if a name is used in several.
set -euo pipefail
base=$1 limit=$2
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fail() {
    status=1
    printf '\n**%s See the log of this check for details.**\n' "$1"
}

if ! gpuyard validate "$@" >&2; then
    fail "A profile is not valid."
    exit 1
fi
# One run starts CDK and its validator once for all profiles.
if ! gpuyard synth "$@" --out "$work/out" >&2; then
    fail "A profile cannot be synthesized, or two have the same name."
    exit 1
fi
# The entire base commit is extracted, because an old profile may refer to a setup script.
mkdir "$work/base"
git archive "$base" | tar -x -C "$work/base"

status=0
for profile in "$@"; do
    read -r name region < <(gpuyard cost "$profile" --json 2>/dev/null |
        python3 -c 'import json, sys; report = json.load(sys.stdin); print(report["name"], report["region"])')
    out=$work/out lint_failed=
    # Of several profiles, each gets a folder with its cluster's name.
    if [ $# -gt 1 ]; then out=$out/$name; fi
    # W3005 is a redundant DependsOn that CDK puts on every function.
    cfn-lint --ignore-checks W3005 --regions "$region" --template "$out"/*.template.json >&2 </dev/null ||
        lint_failed=yes
    against=()
    if gpuyard validate "$work/base/$profile" &>/dev/null; then against=(--against "$work/base/$profile"); fi
    gpuyard cost "$profile" ${against[@]+"${against[@]}"} --format markdown --fail-above "$limit" ||
        fail "This is over the limit of $limit USD an hour, or a node has no known price."
    if [ -n "$lint_failed" ]; then fail "Its templates do not pass cfn-lint."; fi
    echo
done
exit "$status"
