"""Data and checkpoints that `cp` has copied in reach a job, and its results come out, as docs/files.md says."""

import json
import re

import pytest

from tests.support.commands import User, run
from tests.support.files import read_files, write_files
from tests.support.jobs import SMALL_TYPE
from tests.support.profiles import LUSTRE, write_profile

pytestmark = pytest.mark.full

TRAIN = """
set -e
newest=$(ls -t "$GPUYARD_CHECKPOINT_DIR" | head -1)
mkdir -p "$GPUYARD_CHECKPOINT_DIR/final"
cat "$GPUYARD_CHECKPOINT_DIR/$newest/weights" "$1/text" > "$GPUYARD_CHECKPOINT_DIR/final/weights"
echo done > report.txt
"""


@pytest.mark.parametrize("has_lustre", [False, True], ids=["s3", "lustre"])
def test_data_goes_in_a_job_runs_on_it_and_its_results_come_out(sandbox, tmp_path, has_lustre):
    def gpuyard(*arguments):
        environment = sandbox.environment | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        return run("gpuyard", *arguments, env=environment, cwd=tmp_path)

    def deploy(**storage):
        compute = {"instance_type": SMALL_TYPE, "nodes": 1}
        gpuyard("deploy", write_profile(tmp_path, compute=compute, storage=storage), "--yes")

    write_files(tmp_path, {"data/text": b"data", "job/train.sh": TRAIN.encode(), "mine/step-9/weights": b"older "})
    deploy(**({"lustre": LUSTRE} if has_lustre else {}))
    User(sandbox).wait_for("demo", "running")
    said = gpuyard("cp", "data", "cluster.json:work/").stderr
    if has_lustre:
        assert "at /fsx/work/data." in said
        # A node of the sandbox has its /fsx in a folder.
        data = "$GPUYARD_CHECKPOINT_DIR/../../work/data"
    else:
        deploy(datasets={"data": re.search(r's3://[^"]+', said)[0]})
        data = re.search(r"\$GPUYARD_DATASET_\w+", said)[0]
    write_files(tmp_path, {"mine/step-10/weights": b"newer "})
    gpuyard("cp", "mine", "demo:checkpoints/tune")
    done = gpuyard("run", "demo", "--yes", "--dir", "job", "--name", "tune", "--park", "--", "bash", "train.sh", data)
    assert "tune resumes from the checkpoints" in done.stderr

    gpuyard("cp", "demo:checkpoints/tune/final", ".")
    assert read_files(tmp_path / "final") == {"weights": b"newer data"}
    gpuyard("release", "demo", "--yes")
    gpuyard("cp", "demo:work/outputs/tune", "outputs")
    assert list(read_files(tmp_path / "outputs").values()) == [b"done\n"]
    listed = json.loads(gpuyard("ls", "demo:checkpoints/tune", "--json").stdout)["entries"]
    assert [each["name"] for each in listed] == ["final/", "step-10/", "step-9/"]
