"""What the commands say of a job's checkpoints, and `--fresh`."""

import re

import pytest

from tests.support.commands import eventually
from tests.support.jobs import Yard, script
from tests.support.profiles import LUSTRE

# Each node adds its shard to the step that it is given, if any.
SAVE = """
echo "finds:" $(ls "$GPUYARD_CHECKPOINT_DIR" | grep -v "^$1$")
[ -n "$1" ] || exit 0
mkdir -p "$GPUYARD_CHECKPOINT_DIR/$1"
echo weights > "$GPUYARD_CHECKPOINT_DIR/$1/shard-$GPUYARD_NODE_RANK"
"""


@pytest.mark.full
@pytest.mark.parametrize("storage", [{}, {"lustre": LUSTRE}], ids=["s3", "lustre"])
def test_a_job_says_what_it_resumes_from_and_when_it_has_saved_nothing(sandbox, tmp_path, storage):
    yard, folder = Yard(sandbox, 2, storage=storage), script(tmp_path / "job", "", **{"save.sh": SAVE})

    def run(*options, step=""):
        done = yard.run(folder, "--name", "bytes", *options, "--", "bash", "save.sh", step)
        (found,) = {line.partition("finds:")[2].strip() for line in done.stdout.splitlines()}
        return found, done.stderr

    found, said = run(step="step-1")
    assert (found, "resumes" in said, "Its checkpoints go to s3://" in said) == ("", False, True), said
    checkpoint = eventually(lambda: yard.jobs()[-1]["checkpoint"])
    assert (checkpoint["name"], checkpoint["bytes"]) == ("step-1", 16)
    assert re.search(r"succeeded .*\s+checkpoint in S3: step-1, .* ago", yard.gpuyard("jobs", "demo").stdout)

    found, said = run()
    assert found == "step-1"
    assert re.search(r"bytes resumes from the checkpoints in s3://.*; the newest in S3 is step-1, saved .* ago", said)
    assert "It saved no new checkpoint. The earlier ones are in s3://" in said

    found, said = run("--fresh")
    assert (found, "It saved no checkpoint in $GPUYARD_CHECKPOINT_DIR." in said) == ("", True), said
    bucket, prefix = re.search(r"Moved the checkpoints of bytes to s3://([^/]+)/(\S+)", said).groups()
    moved = yard.aws.s3.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]
    assert [each["Key"].removeprefix(prefix) for each in moved] == ["step-1/shard-0", "step-1/shard-1"]

    yard.run(folder, "--detach", "--name", "bytes", "--", "bash", "-c", "bash save.sh step-2; sleep 9999")
    eventually(lambda: yard.checkpoint and yard.checkpoint.bytes == 16)
    assert re.search(r"Checkpoint in S3 +step-2, .* ago", yard.gpuyard("status", "demo").stdout)
    assert yard.status("demo")["pools"][0]["job"]["checkpoint"]["name"] == "step-2"
