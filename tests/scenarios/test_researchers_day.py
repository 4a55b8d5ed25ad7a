"""Two people share a cluster for a day, through the CLI alone. Only the loss of a node comes from outside."""

import json
import re
import socket
import subprocess
import urllib.request
from urllib.error import URLError

import pytest

from gpuyard.aws.groups import Groups
from tests.support.audit import audited_sandbox
from tests.support.commands import aws_in, eventually, run
from tests.support.jobs import SMALL_TYPE, patiently

PROFILE = f"""\
name: lab
region: us-east-1
network: {{zone: use1-az6}}
compute: {{instance_type: {SMALL_TYPE}, nodes: 2, start: false}}
storage:
  lustre: {{capacity_gib: 1200}}
teardown: {{idle_after: 10m, monthly_cap_usd: 5000}}
"""
# A job runs until a file with its name has been copied in. A sandbox node has /fsx under its own root.
JOB = """\
set -eu
work=$GPUYARD_CHECKPOINT_DIR/../../work
echo "$GPUYARD_JOB_NAME starts on node $GPUYARD_NODE_RANK of $GPUYARD_NUM_NODES"
until test -e "$work/go/$GPUYARD_JOB_NAME"; do sleep 0.5; done
if test "$GPUYARD_NODE_RANK" = 0; then
    tr a-z A-Z <"$work/data/words.txt" >"$GPUYARD_CHECKPOINT_DIR/result.txt"
fi
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def page(port, path):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}") as response:
            return response.read()
    except (URLError, ConnectionError):
        return None


@pytest.mark.full
def test_from_data_on_a_laptop_to_results_on_it_with_the_pool_parked_and_the_spend_split(tmp_path):
    for name, text in {"lab.yaml": PROFILE, "code/job.sh": JOB, "data/words.txt": "hello\n", "go": ""}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    with audited_sandbox(pace=6) as sandbox:

        def environment(person):
            return sandbox.environment | {"AWS_ACCESS_KEY_ID": person, "XDG_CACHE_HOME": str(tmp_path / "cache")}

        def gpuyard(*arguments, person="ana", **options):
            return run("gpuyard", *arguments, env=environment(person), cwd=tmp_path, **options)

        def report(*arguments):
            return json.loads(gpuyard(*arguments, "--json").stdout)

        def jobs():
            return {job["name"]: job for job in report("jobs", "lab")["jobs"]}

        def await_starts(name, number):
            patiently(lambda: gpuyard("logs", "lab", name).stdout.count("starts on node") == number)

        def let_end(name):
            gpuyard("cp", "go", f"lab:work/go/{name}", "--now")

        gpuyard("deploy", "lab.yaml", "--yes")
        # A job that only waits for its file does no work, and its pool would be parked as idle.
        gpuyard("hold", "lab", "--for", "10h")
        gpuyard("cp", "data", "lab:work/")
        assert "words.txt" in gpuyard("ls", "lab:work/data").stdout
        for person, name, nodes in (("ana", "first", 1), ("ben", "second", 2), ("ana", "third", 1)):
            options = ("--queue", "--detach", "--yes", "--name", name, "--nodes", nodes, "--dir", "code")
            gpuyard("run", "lab", *options, "--", "bash", "job.sh", person=person)
        assert [(job["owner"], job["place"]) for job in jobs().values()] == [("ana", None), ("ben", 1), ("ana", 2)]
        await_starts("first", 1)
        (pool,) = report("status", "lab")["pools"]
        assert (pool["desired"], [job["name"] for job in pool["queue"]]) == (1, ["second", "third"])

        let_end("first")
        await_starts("second", 2)
        lost = report("status", "lab")["pools"][0]["instances"][0]["id"]
        Groups(aws_in(sandbox), "lab").replace_node(lost)
        await_starts("second", 4)
        assert (jobs()["second"]["attempts"], jobs()["third"]["place"]) == (2, 1)

        port, pipes = str(free_port()), {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        server = f"echo on the node >page; exec python3 -m http.server --bind 127.0.0.1 {port}"
        serve = ["gpuyard", "shell", "lab", "--", "sh", "-c", server]
        forward = ["gpuyard", "forward", "lab", port, "--local-port", "0"]
        with (
            subprocess.Popen(serve, env=environment("ben"), **pipes) as serving,
            subprocess.Popen(forward, env=environment("ben"), **pipes) as forwarding,
        ):
            try:
                local_port = re.search(r"127\.0\.0\.1:(\d+)", forwarding.stderr.readline())[1]
                assert eventually(lambda: page(local_port, "page")) == b"on the node\n"
            finally:
                serving.terminate()
                forwarding.terminate()

        let_end("second")
        await_starts("third", 1)
        let_end("third")
        patiently(lambda: jobs()["third"]["ended_at"])
        gpuyard("hold", "lab", "--for", "0m")
        patiently(lambda: report("status", "lab")["state"] == "parked")
        gpuyard("cp", "lab:checkpoints/", "results")
        results = {file.parent.name: file.read_text() for file in tmp_path.glob("results/*/result.txt")}
        assert results == dict.fromkeys(("first", "second", "third"), "HELLO\n")

        first, second, third = ended = list(jobs().values())
        assert [(job["state"], job["attempts"]) for job in ended] == [("succeeded", each) for each in (1, 2, 1)]
        assert first["ended_at"] <= second["dequeued_at"] <= second["ended_at"] <= third["dequeued_at"]
        costs, status = report("jobs", "lab", "--by", "owner"), report("status", "lab")
        assert "idle" in status["pools"][0]["reason"]
        assert {each["owner"]: (each["jobs"], each["cost_usd"]) for each in costs["owners"]} == {
            "ana": (2, round(first["cost_usd"] + third["cost_usd"], 2)),
            "ben": (1, round(second["cost_usd"], 2)),
        }
        assert min(first["cost_usd"], second["cost_usd"], third["cost_usd"], costs["idle"]["cost_usd"]) > 0
        # The rest of the month's spend is Lustre's, the network's and the volumes'.
        assert 0.5 * status["spend"]["usd"] < costs["total_usd"] < status["spend"]["usd"]
        assert "(idle time)" in gpuyard("jobs", "lab", "--by", "owner").stdout
