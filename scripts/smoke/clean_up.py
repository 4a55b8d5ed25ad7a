"""Deletes the smoke test's cluster and its bucket."""

import signal
import tempfile
from pathlib import Path

from botocore.exceptions import BotoCoreError, ClientError

from gpuyard.aws.buckets import kept_buckets
from gpuyard.aws.clients import Aws
from gpuyard.aws.errors import describe_problem
from gpuyard.cli.output import say

from .commands import gpuyard, on_signals

# Nothing on the test's file system is worth keeping, and --full leaves a file there that cannot be exported.
DESTROY_OPTIONS = ("--now", "--lose-unexported-files")


def destroy_command(name: str, region: str) -> str:
    return f"gpuyard destroy {name} --region {region} {' '.join(DESTROY_OPTIONS)}"


def clean_up(profile: Path, name: str, region: str) -> bool:
    """Returns whether nothing is left. It cannot be interrupted."""
    on_signals(signal.SIG_IGN)
    with tempfile.NamedTemporaryFile("w", prefix=f"gpuyard-{name}-", suffix=".log", delete=False) as log:
        say(f"\nCleaning up, which goes on if this terminal closes. Its output is in {log.name}.")
        # A live job would refuse the rest. Parking ends one on the nodes, and cancelling one on SageMaker.
        # Both fail where nothing was deployed.
        gpuyard("park", profile, "--now", "--yes", output=log)
        gpuyard("cancel", profile, "--now", "--yes", output=log)
        if not gpuyard("destroy", profile, *DESTROY_OPTIONS, "--yes", timeout=None, output=log).passed:
            say(f"SOMETHING MAY STILL BILL; see {log.name}. Run: {destroy_command(name, region)}")
            return False
    aws = Aws(region)
    try:
        for bucket in kept_buckets(aws, name, as_advice=False):
            aws.session.resource("s3").Bucket(bucket).object_versions.delete()
            aws.s3.delete_bucket(Bucket=bucket)
            say(f"Deleted the bucket {bucket}.")
    except (BotoCoreError, ClientError) as error:
        say(f"The bucket of {name} is left, with a few MB in it. {describe_problem(error)}")
        return False
    Path(log.name).unlink()
    return True
