"""One host of a SageMaker job: a folder that stands for /opt/ml, as SageMaker's guide lays it out, and a process."""

from __future__ import annotations

import contextlib
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from botocore.exceptions import ClientError

from gpuyard.backends.sagemaker.records import LOG_GROUP
from gpuyard.sandbox.kill import kill_marked
from gpuyard.sandbox.machine import LOOPBACK, SHARED_COMPUTER
from gpuyard.sandbox.services.lustre_link import LinkedFolder
from gpuyard.sandbox.world import Json, World

_MARK = "GPUYARD_SANDBOX_HOST"
_ALL_EVENTS = ("NEW", "CHANGED", "DELETED")


class TrainingHost:
    def __init__(self, world: World, region: str, request: Json, index: int) -> None:
        self._world, self._region, self._request, self._index = world, region, request, index
        self._root = world.folder / "training" / request["TrainingJobName"] / f"algo-{index + 1}"
        self._s3, self._logs = world.client("s3", region), world.client("logs", region)
        self._stream = {
            "logGroupName": LOG_GROUP,
            "logStreamName": f"{request['TrainingJobName']}/algo-{index + 1}-{int(time.time())}",
        }
        self._process: subprocess.Popen[bytes] | None = None
        self._checkpoints: LinkedFolder | None = None
        self._shipped = 0

    def _here(self, text: str) -> str:
        return str(self._root) + text.removeprefix("/opt/ml") if text.startswith("/opt/ml/") else text

    def start(self) -> None:
        request, root = self._request, self._root
        for folder in ("input/config", "input/data", "output", "model", "tmp"):
            (root / folder).mkdir(parents=True)
        # Addresses, since nothing here would resolve algo-1.
        hosts = [f"127.0.0.{index + 1}" for index in range(request["ResourceConfig"]["InstanceCount"])]
        resources = {"current_host": hosts[self._index], "hosts": hosts, "network_interface_name": LOOPBACK}
        (root / "input/config/resourceconfig.json").write_text(json.dumps(resources))
        for channel in request.get("InputDataConfig", []):
            self._provide(root / "input/data" / channel["ChannelName"], channel["DataSource"])
        if checkpoints := request.get("CheckpointConfig"):
            bucket, _, prefix = checkpoints["S3Uri"].removeprefix("s3://").partition("/")
            (folder_here := Path(self._here(checkpoints["LocalPath"]))).mkdir()
            self._checkpoints = LinkedFolder(self._s3, folder_here, bucket, prefix)
            self._checkpoints.import_listing()
        with contextlib.suppress(ClientError):
            self._logs.create_log_group(logGroupName=LOG_GROUP)
        self._logs.create_log_stream(**self._stream)
        algorithm = request["AlgorithmSpecification"]
        program, *options = map(self._here, algorithm["ContainerEntrypoint"])
        environment = {
            **self._world.guest_environment(self._region, request["RoleArn"].rpartition("/")[2]),
            **SHARED_COMPUTER,
            **{name: self._here(value) for name, value in request.get("Environment", {}).items()},
            "TRAINING_JOB_NAME": request["TrainingJobName"],
            "TMPDIR": str(root / "tmp"),
            _MARK: str(root),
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

    def _provide(self, folder: Path, source: Json) -> None:
        if lustre := source.get("FileSystemDataSource"):
            # The path begins with the file system's mount name.
            mount_name, _, path = lustre["DirectoryPath"].lstrip("/").partition("/")
            fsx = self._world.client("fsx", self._region)
            (found,) = fsx.describe_file_systems(FileSystemIds=[lustre["FileSystemId"]])["FileSystems"]
            if mount_name != found["LustreConfiguration"]["MountName"] or "VpcConfig" not in self._request:
                raise OSError(f"cannot mount {lustre['DirectoryPath']}")
            folder.symlink_to(self._world.folder / "lustre" / lustre["FileSystemId"] / path)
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
        return self._process.poll() if self._process else None

    @property
    def failed_at(self) -> float:
        file = self._root / "output/failure"
        return file.stat().st_mtime if file.exists() else time.time()

    @property
    def failure(self) -> str:
        file = self._root / "output/failure"
        return f"AlgorithmError: {file.read_text() if file.exists() else ''}, exit code: {self.status}"[:1024]

    def sync(self) -> None:
        if self._checkpoints:
            self._checkpoints.export(_ALL_EVENTS, retry_failed=True)
        with (self._root / "console").open("rb") as console:
            console.seek(self._shipped)
            *lines, _ = console.read().split(b"\n")
        if lines:
            now = int(time.time() * 1000)
            events = [{"timestamp": now, "message": line.decode(errors="replace") or " "} for line in lines]
            self._logs.put_log_events(**self._stream, logEvents=events)
            self._shipped += sum(len(line) + 1 for line in lines)

    def signal(self) -> None:
        if self._process:
            self._process.terminate()

    def kill(self) -> None:
        kill_marked(_MARK, str(self._root))

    def remove(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
