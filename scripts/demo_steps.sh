# shellcheck shell=bash
# What scripts/demo does inside the sandbox.
set -euo pipefail

profile=examples/demo.yaml
cluster=demo

heading() { printf '\n== %s\n' "$1"; }
show() {
    printf '\n$ %s\n' "$*"
    "$@"
}
wait_for() {
    for _ in {1..120}; do
        [[ $(gpuyard status "$cluster") == *" is $1."* ]] && return
        sleep 1
    done
    gpuyard status "$cluster"
    echo "The cluster never became $1." >&2
    exit 1
}

heading "One profile"
show cat "$profile"
show gpuyard validate "$profile"

heading "The real CDK CLI deploys it, to an emulated account"
show gpuyard deploy "$profile" --yes

heading "Each node runs the real boot script, against stand-ins for its GPUs and network cards"
wait_for running
nodes=("$GPUYARD_SANDBOX"/nodes/*)
for node in "${nodes[@]}"; do echo 97 >"$node/sandbox/load"; done
printf '\nThe log of %s:\n' "${nodes[0]##*/}"
sed 's/^/  /' "${nodes[0]}/sandbox/console"

heading "A job loads the GPUs and writes a checkpoint. The clock runs 20 times as fast"
mkdir "${nodes[0]}/fsx/checkpoints/llama"
echo "the weights at step 1000" >"${nodes[0]}/fsx/checkpoints/llama/step-1000"
sleep 6
show gpuyard status "$cluster"

heading "The job ends and everyone goes home. From here on, only the deployed Lambda code acts"
for node in "${nodes[@]}"; do rm "$node/sandbox/load"; done
wait_for parked
show gpuyard status "$cluster"
wait_for released
show gpuyard status "$cluster"

heading "Monday: it comes back, and so does the checkpoint"
show gpuyard up "$cluster" --yes
wait_for running
nodes=("$GPUYARD_SANDBOX"/nodes/*)
printf '\n$ cat /fsx/checkpoints/llama/step-1000\n'
grep "step 1000" "${nodes[0]}/fsx/checkpoints/llama/step-1000"

heading "Destroying it waits for the same proof of export, and keeps the bucket"
show gpuyard destroy "$cluster" --yes

bash scripts/demo_alerts.sh "$GPUYARD_SANDBOX/alerts.jsonl"
