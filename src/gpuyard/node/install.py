"""Downloads the node's code, or reports a failed boot. It is embedded in the user data, so it stands alone."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

import boto3
from botocore.exceptions import BotoCoreError, ClientError

# The download is retried, because a new IAM role takes some seconds to propagate.
ATTEMPTS = 8
# Trying again does not help after these errors.
NOT_FOUND_CODES = ("NoSuchBucket", "NoSuchKey")


def fetch(config: Path, target: str) -> int:
    """Downloads the node's code to `target`, and returns the exit status."""
    settings = json.loads(config.read_text(encoding="utf-8"))
    bucket, key = settings["code"]["bucket"], settings["code"]["key"]
    for attempt in range(ATTEMPTS):
        time.sleep(attempt)
        try:
            s3 = boto3.Session(region_name=settings["region"]).client("s3")
            Path(target).write_bytes(s3.get_object(Bucket=bucket, Key=key)["Body"].read())
            return 0
        except (BotoCoreError, ClientError) as error:
            problem = error
            if isinstance(error, ClientError) and error.response.get("Error", {}).get("Code") in NOT_FOUND_CODES:
                break
    print(f"cannot fetch s3://{bucket}/{key}: {problem}. Check the subnet's route to S3, and deploy again.")
    return 1


def report(config: Path, node: str, problem: str) -> int:
    """Writes the reason for a failed boot to the node's stream in CloudWatch Logs."""
    settings = json.loads(config.read_text(encoding="utf-8"))
    logs = boto3.Session(region_name=settings["region"]).client("logs")
    group, stream, now = settings["log_group"], f"{settings['pool']}/{node}", int(time.time() * 1000)
    logs.create_log_stream(logGroupName=group, logStreamName=stream)
    logs.put_log_events(
        logGroupName=group,
        logStreamName=stream,
        logEvents=[{"timestamp": now, "message": f"boot failed: {problem}"}],
    )
    return 0


if __name__ == "__main__":
    config_file, rest = Path(sys.argv[2]), sys.argv[3:]
    sys.exit(fetch(config_file, *rest) if sys.argv[1] == "fetch" else report(config_file, *rest))
