"""Emulates one host of a SageMaker training job."""

from __future__ import annotations

import contextlib
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from botocore.exceptions import ClientError

from gpuyard.sandbox.context import Json, SandboxContext
from gpuyard.sandbox.kill import kill_marked
from gpuyard.sandbox.machine import LOOPBACK, SHARED_COMPUTER
from gpuyard.sandbox.services.synced_folder import SyncedFolder
from gpuyard.util.names import SAGEMAKER_LOG_GROUP

_HOST_VARIABLE = "GPUYARD_SANDBOX_HOST"
_ALL_EVENTS = ("NEW", "CHANGED", "DELETED")


class TrainingHost:
    """A local process, with a folder that stands for /opt/ml and is laid out as SageMaker's guide describes."""

    def __init__(self, context: SandboxContext, region: str, request: Json, index: int) -> None:
        self._context, self._region, self._request, self._index = context, region, request, index
        self._root = context.folder / "training" / request["TrainingJobName"] / f"algo-{index + 1}"
        self._s3, self._logs = context.client("s3", region), context.client("logs", region)
        self._stream = {
            "logGroupName": SAGEMAKER_LOG_GROUP,
            "logStreamName": f"{request['TrainingJobName']}/algo-{index + 1}-{int(time.time())}",
        }
        self._process: subprocess.Popen[bytes] | None = None
        self._checkpoints: SyncedFolder | None = None
        self._logged_bytes = 0

    def _local_path(self, text: str) -> str:
        """Maps a path under /opt/ml to the host's folder, and returns any other text unchanged."""
        return str(self._root) + text.removeprefix("/opt/ml") if text.startswith("/opt/ml/") else text

    def start(self) -> None:
        """Prepares the host's folders, input channels and log stream, and starts the job's entry point."""
        request, root = self._request, self._root
        for folder in ("input/config", "input/data", "output", "model", "tmp"):
            (root / folder).mkdir(parents=True)
        # The hosts are named by address, because a name such as algo-1 would not resolve here.
        hosts = [f"127.0.0.{index + 1}" for index in range(request["ResourceConfig"]["InstanceCount"])]
        resources = {"current_host": hosts[self._index], "hosts": hosts, "network_interface_name": LOOPBACK}
        (root / "input/config/resourceconfig.json").write_text(json.dumps(resources))
        for channel in request.get("InputDataConfig", []):
            self._prepare_channel(root / "input/data" / channel["ChannelName"], channel["DataSource"])
        if checkpoints := request.get("CheckpointConfig"):
            bucket, _, prefix = checkpoints["S3Uri"].removeprefix("s3://").partition("/")
            (local_folder := Path(self._local_path(checkpoints["LocalPath"]))).mkdir()
            self._checkpoints = SyncedFolder(self._s3, local_folder, bucket, prefix)
            self._checkpoints.import_listing()
        with contextlib.suppress(ClientError):
            self._logs.create_log_group(logGroupName=SAGEMAKER_LOG_GROUP)
        self._logs.create_log_stream(**self._stream)
        algorithm = request["AlgorithmSpecification"]
        program, *options = map(self._local_path, algorithm["ContainerEntrypoint"])
        environment = {
            **self._context.guest_environment(self._region, request["RoleArn"].rpartition("/")[2]),
            **SHARED_COMPUTER,
            **{name: self._local_path(value) for name, value in request.get("Environment", {}).items()},
            "TRAINING_JOB_NAME": request["TrainingJobName"],
            "TMPDIR": str(root / "tmp"),
            _HOST_VARIABLE: str(root),
        }
        with (root / "console").open("wb") as console:
            self._process = subprocess.Popen(
                [
                    sys.executable if program == "python3" else program,
                    *options,
                    *algorithm.get("ContainerArguments", []),
                ],
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                cwd=root,
                env=environment,
                start_new_session=True,
            )

    def _prepare_channel(self, folder: Path, source: Json) -> None:
        """Makes an input channel's data available in `folder`, from Lustre or from S3."""
        if lustre := source.get("FileSystemDataSource"):
            # The path begins with the file system's mount name.
            mount_name, _, path = lustre["DirectoryPath"].lstrip("/").partition("/")
            fsx = self._context.client("fsx", self._region)
            (found,) = fsx.describe_file_systems(FileSystemIds=[lustre["FileSystemId"]])["FileSystems"]
            if mount_name != found["LustreConfiguration"]["MountName"] or "VpcConfig" not in self._request:
                raise OSError(f"cannot mount {lustre['DirectoryPath']}")
            folder.symlink_to(self._context.folder / "lustre" / lustre["FileSystemId"] / path)
            return
        uri = source["S3DataSource"]["S3Uri"]
        bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        keys = [each["Key"] for page in pages for each in page.get("Contents", []) if not each["Key"].endswith("/")]
        if not keys:
            raise OSError(f"no S3 objects found under {uri}")
        for key in keys:
            file = folder / key[prefix.rfind("/") + 1 :]
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self._s3.get_object(Bucket=bucket, Key=key)["Body"].read())

    @property
    def status(self) -> int | None:
        """The process's exit status, or None if it has not exited."""
        return self._process.poll() if self._process else None

    @property
    def failed_at(self) -> float:
        file = self._root / "output/failure"
        return file.stat().st_mtime if file.exists() else time.time()

    @property
    def failure(self) -> str:
        """The FailureReason that SageMaker would report for this host."""
        file = self._root / "output/failure"
        return f"AlgorithmError: {file.read_text() if file.exists() else ''}, exit code: {self.status}"[:1024]

    def sync(self) -> None:
        """Uploads changed checkpoints to S3, and sends new lines of output to CloudWatch Logs."""
        if self._checkpoints:
            self._checkpoints.export(_ALL_EVENTS, retry_failed=True)
        with (self._root / "console").open("rb") as console:
            console.seek(self._logged_bytes)
            *lines, _ = console.read().split(b"\n")
        if lines:
            now = int(time.time() * 1000)
            events = [{"timestamp": now, "message": line.decode(errors="replace") or " "} for line in lines]
            self._logs.put_log_events(**self._stream, logEvents=events)
            self._logged_bytes += sum(len(line) + 1 for line in lines)

    def signal(self) -> None:
        """Sends SIGTERM to the entry point, as SageMaker does when it stops a job."""
        if self._process:
            self._process.terminate()

    def kill(self) -> None:
        kill_marked(_HOST_VARIABLE, str(self._root))

    def remove(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
