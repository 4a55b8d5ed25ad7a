"""The smoke test's steps. Each returns whether the next can follow, and notes what it saw."""

import contextlib
import json
import re
import shutil
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from gpuyard.aws.clients import Aws
from gpuyard.aws.errors import describe_problem
from gpuyard.cli.output import say
from gpuyard.cost.live import QUERIES, LivePrices
from gpuyard.hardware.sagemaker import pytorch_image
from gpuyard.operations.connect import open_cluster
from gpuyard.operations.jobs import all_jobs
from gpuyard.operations.status import cluster_status
from gpuyard.operations.status_report import ClusterStatus
from gpuyard.profile.model import DEFAULT_POOL
from gpuyard.state.records import CLUSTER, LustreState, PoolState, Release
from gpuyard.teardown.clients import ClusterClients
from gpuyard.util.clock import Clock
from gpuyard.util.durations import HOUR, MINUTE
from gpuyard.util.errors import OperationError

from . import probe
from .commands import STEP_SECONDS, Outcome, gpuyard
from .observations import Observations, Step

EXAMPLE = Path(__file__).parents[2] / "examples/training"
JOB = "smoke"
STEPS = 20
# With this NCCL says in its own words which network it takes.
_NCCL_REPORT = ("--env", "NCCL_DEBUG=INFO")
_POLL_SECONDS = 20
_LINES_KEPT = 15
_LAMBDA_ERROR = re.compile(r"\[ERROR\]|Error\b|Denied|Unauthorized|timed out")


def final_weights(output: str | None) -> str | None:
    return next(iter(re.findall(r"final weights: (\w+)", output or "")), None)


def has_resumed(first: str | None, again: str) -> bool:
    """Whether the example found its last checkpoint, and the same weights in it."""
    return f"resumed from step {STEPS} " in again and final_weights(again) == final_weights(first) is not None


class Trial:
    def __init__(self, profile: Path, name: str, seen: Observations) -> None:
        self.profile, self.name, self.seen = profile, name, seen
        self.aws, self.clock = Aws(seen.region), Clock.from_environment()
        self.clients = ClusterClients.of(self.aws, name)

    def run_basic(self) -> None:
        if self._step("deploy", self._deploy) and self._step("train", self._run_example):
            self._step("all-reduce", self._all_reduce)
            self._step("park", self._park)

    def run_full(self, *, sagemaker: bool) -> None:
        self._read_prices_and_quotas()
        if not self._steps({"deploy": self._deploy, "boot": self._boot, "train": self._train}):
            return
        self._step("probe", self._probe)
        if shutil.which("session-manager-plugin"):
            self._step("shell", lambda: self._gpuyard("shell", "--", "true"))
        self._step("all-reduce", self._all_reduce)
        # Where the Lambda fails, the user's own permissions take over, so that the later questions are still answered.
        parked = self._step("unattended park", self._await_park) or self._step("manual park", self._park)
        released = parked and self._step("unattended release", self._await_release)
        self._read_lambda_errors()
        if not ((released or self._step("manual release", self._release)) and self._step("up", self._up)):
            return
        self._step("checkpoint read back", self._read_back)
        if pytorch_image(self.seen.region):
            self._step("container", self._probe_in_container)
        self._step("event log", self._provoke_event_log)
        if self._step("park", self._park) and sagemaker:
            self._steps({"sagemaker": self._train_on_sagemaker, "sagemaker failure": self._fail_on_sagemaker})

    def _steps(self, steps: dict[str, Callable[[], Outcome]]) -> bool:
        return all(self._step(name, action) for name, action in steps.items())

    def _step(self, name: str, action: Callable[[], Outcome]) -> bool:
        started, self.seen.unfinished_step = time.monotonic(), name
        outcome = action()
        self.seen.unfinished_step = None
        lines = [] if outcome.passed else [line for line in outcome.stderr.splitlines() if line.strip()]
        minutes = (time.monotonic() - started) / MINUTE
        self.seen.steps[name] = Step(outcome.passed, minutes, "\n".join(lines[-_LINES_KEPT:]))
        return outcome.passed

    def _gpuyard(self, command: str, *arguments: object, timeout: float = STEP_SECONDS) -> Outcome:
        return gpuyard(command, self.profile, *arguments, timeout=timeout)

    @contextlib.contextmanager
    def _looking(self) -> Iterator[None]:
        """A call that only looks may fail without ending the test. Its question then stays open."""
        try:
            yield
        except (BotoCoreError, ClientError, OperationError) as error:
            problem = str(error) if isinstance(error, OperationError) else describe_problem(error)
            if problem not in self.seen.errors:
                say(f"warning: {problem}")
                self.seen.errors.append(problem)

    def _wait(self, what: str, seconds: float, verdict: Callable[[], Outcome | None]) -> Outcome:
        """Asks `verdict` until it gives an Outcome. It only reads, so whatever happens is the cluster's own doing."""
        say(f"\nWaiting for {what}, for at most {seconds / MINUTE:.0f} minutes.")
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with self._looking():
                if outcome := verdict():
                    return outcome
            self.clock.sleep(_POLL_SECONDS)
        return Outcome(False, stderr=f"It waited {seconds / MINUTE:.0f} minutes for {what}.")

    def _status(self) -> ClusterStatus:
        return cluster_status(self.aws, self.name, self.clock.now())

    def _deploy(self) -> Outcome:
        return self._gpuyard("deploy", "--yes")

    def _park(self) -> Outcome:
        return self._gpuyard("park", "--yes")

    def _release(self) -> Outcome:
        return self._gpuyard("release", "--yes")

    def _hold(self) -> Outcome:
        """The limits are short, and must not park the pool between two steps."""
        return self._gpuyard("hold", "--for", "2h")

    def _boot(self) -> Outcome:
        def verdict() -> Outcome | None:
            (pool,) = self._status().pools
            self.seen.booted_nodes = pool.instances or self.seen.booted_nodes
            if (lustre := self.clients.table.get(LustreState, CLUSTER)) and lustre.import_problem:
                return Outcome(False, stderr=lustre.import_problem)
            # A pool that never got its nodes is parked after start_timeout.
            state = self.clients.table.get(PoolState, pool.name)
            if pool.state in ("running", "failed") or (state and state.mode == "parked" and not state.awaits_import):
                return Outcome(pool.state == "running", stderr=pool.reason)
            return None

        held = self._hold()
        return self._wait("the nodes to be ready", HOUR, verdict) if held.passed else held

    def _run_example(self, *options: object) -> Outcome:
        script = ("train.py", "--steps", STEPS)
        return self._gpuyard("run", "--yes", "--name", JOB, "--dir", EXAMPLE, *options, "--", *script)

    def _run_probe(self, action: str, *options: object) -> tuple[Outcome, dict[str, Any] | None]:
        """With the example's requirements, so that the nodes use the environment that they have already built."""
        (folder := self.profile.with_name("probe")).mkdir(exist_ok=True)
        for file in (probe.__file__, EXAMPLE / "requirements.txt"):
            shutil.copy(file, folder)
        script = ("probe.py", action, "--seconds", MINUTE / self.clock.pace)
        outcome = self._gpuyard("run", "--yes", "--name", JOB, "--dir", folder, *options, "--", *script)
        printed = re.search(rf"{probe.MARK} (\{{.*\}})", outcome.stdout)
        return outcome, json.loads(printed[1]) if printed else None

    def _train(self) -> Outcome:
        outcome = self._run_example(*_NCCL_REPORT)
        self.seen.training = outcome.stdout
        return outcome

    def _probe(self) -> Outcome:
        outcome, self.seen.node = self._run_probe("describe")
        return outcome

    def _probe_in_container(self) -> Outcome:
        outcome, self.seen.container = self._run_probe("describe", "--image", pytorch_image(self.seen.region))
        return outcome

    def _all_reduce(self) -> Outcome:
        outcome = self._gpuyard("check", "--yes", "--json")
        if not outcome.stdout.strip():
            return outcome
        self.seen.network_check = json.loads(outcome.stdout)
        return Outcome(outcome.passed, stderr="\n".join(self.seen.network_check["problems"]))

    def _read_idle_loads(self, nodes: list[str], idle_since: float) -> None:
        with self._looking():
            loads = self.clients.instances.loads(self.seen.instance_type, nodes, idle_since, self.clock.now())
            self.seen.idle_loads = [load for each in loads.values() for at, load in each.items() if at >= idle_since]

    def _await_park(self) -> Outcome:
        idle_since = self.clock.now()

        def verdict() -> Outcome | None:
            (pool,) = self._status().pools
            if pool.state == "running":
                self.seen.idle_nodes = pool.instances
                self._read_idle_loads([node.id for node in pool.instances], idle_since)
            state = self.seen.pool = self.clients.table.get(PoolState, DEFAULT_POOL)
            if state and pool.state in ("parked", "released"):
                return Outcome(state.cause == "idle", stderr=f"The pool was parked for another reason: {state.reason}")
            return None

        lifted = self._gpuyard("hold", "--for", "0m")
        return self._wait("the teardown Lambda to park the idle pool", HOUR, verdict) if lifted.passed else lifted

    def _await_release(self) -> Outcome:
        lustres: list[LustreState] = []

        def verdict() -> Outcome | None:
            lustres.extend(filter(None, [self.clients.table.get(LustreState, CLUSTER)]))
            release = self.seen.release = self.clients.table.get(Release, CLUSTER)
            if release and release.phase in ("done", "blocked"):
                return Outcome(release.phase == "done", stderr=release.problem)
            return None

        outcome = self._wait("the teardown Lambda to release Lustre", 2 * HOUR, verdict)
        if lustres:
            self._read_export_queue(lustres[-1])
        return outcome

    def _read_export_queue(self, lustre: LustreState) -> None:
        left_at = lustre.writer_seen_at or lustre.created_at
        dimensions = {"FileSystemId": lustre.file_system_id, "Publisher": "AutoExport"}
        with self._looking():
            points = self.aws.cloudwatch.get_metric_statistics(
                Namespace="AWS/FSx",
                MetricName="AgeOfOldestQueuedMessage",
                Dimensions=[{"Name": name, "Value": value} for name, value in dimensions.items()],
                StartTime=datetime.fromtimestamp(left_at, UTC),
                EndTime=datetime.fromtimestamp(self.clock.now(), UTC),
                Period=60,
                Statistics=["Maximum"],
            )["Datapoints"]
            ages = {int((each["Timestamp"].timestamp() - left_at) // MINUTE): each["Maximum"] for each in points}
            self.seen.export_queue = {minute: age for minute, age in sorted(ages.items()) if minute >= 1}

    def _log_lines(self, group: str) -> list[str]:
        pages = self.aws.logs.get_paginator("filter_log_events").paginate(logGroupName=group)
        return [message.strip() for message in pages.search("events[].message")]

    def _read_lambda_errors(self) -> None:
        with self._looking():
            lines = self._log_lines(self.clients.id.names.function_logs)
            self.seen.lambda_errors = [line for line in lines if _LAMBDA_ERROR.search(line)]

    def _up(self) -> Outcome:
        if not (held := self._hold()).passed:
            return held
        outcome = self._gpuyard("up", "--yes", timeout=2 * HOUR)
        with self._looking():
            if outcome.passed and (file_system_id := self._status().file_system_id):
                found = self.aws.fsx.describe_data_repository_tasks(
                    Filters=[{"Name": "file-system-id", "Values": [file_system_id]}]
                )
                self.seen.import_tasks = found["DataRepositoryTasks"]
        return outcome

    def _resume(self, *options: object) -> Outcome:
        outcome = self._run_example(*options)
        if outcome.passed and not has_resumed(self.seen.training, outcome.stdout):
            return Outcome(False, outcome.stdout, "The job ran, but did not resume with the weights that were saved.")
        return outcome

    def _read_back(self) -> Outcome:
        outcome = self._resume()
        self.seen.resumed_training = outcome.stdout
        return outcome

    def _provoke_event_log(self) -> Outcome:
        """A release takes an empty event log as proof, which holds only if a failed export does show up there."""

        def verdict() -> Outcome | None:
            if (lustre := self.clients.table.get(LustreState, CLUSTER)) is None:
                return Outcome(False, stderr="The state table has no record of the file system.")
            (found,) = self.aws.fsx.describe_file_systems(FileSystemIds=[lustre.file_system_id])["FileSystems"]
            self.seen.log_level = found["LustreConfiguration"].get("LogConfiguration", {}).get("Level", "not set")
            self.seen.export_failures, _ = self.clients.file_systems.export_failures(
                lustre.file_system_id, lustre.failures_cleared_at
            )
            self.seen.event_log = self._log_lines(self.clients.id.names.lustre_logs)
            return Outcome(True) if self.seen.export_failures else None

        outcome, self.seen.rebuilt_node = self._run_probe("provoke")
        return self._wait("FSx to log a failed export", 15 * MINUTE, verdict) if outcome.passed else outcome

    def _train_on_sagemaker(self) -> Outcome:
        outcome = self._resume("--on", "sagemaker", *_NCCL_REPORT)
        self.seen.sagemaker_training = outcome.stdout
        return outcome

    def _fail_on_sagemaker(self) -> Outcome:
        outcome, _ = self._run_probe("fail", "--on", "sagemaker")
        with self._looking():
            job = all_jobs(open_cluster(self.aws, self.name, self.clock, say))[-1]
            self.seen.sagemaker_failure = job if "fail" in job.command and job.state == "failed" else None
            if f"wrote {probe.LAST_FILE}" in outcome.stdout:
                bucket, _, prefix = job.checkpoints.removeprefix("s3://").partition("/")
                listed = self.aws.s3.list_objects_v2(Bucket=bucket, Prefix=prefix + probe.LAST_FILE)
                self.seen.sagemaker_uploaded = bool(listed.get("Contents"))
        failed = self.seen.sagemaker_failure
        return Outcome(failed is not None and failed.exit_status == probe.FAILURE_STATUS, stderr=outcome.stderr)

    def _read_prices_and_quotas(self) -> None:
        items = [("ec2", self.seen.instance_type), ("sagemaker", f"ml.{self.seen.instance_type}"), *QUERIES]
        with self._looking():
            prices = LivePrices(self.aws, datetime.now(UTC).date())
            self.seen.prices_found = {" ".join(item): bool(prices.fetch(*item, self.seen.region)) for item in items}
        with self._looking():
            pages = self.aws.service_quotas.get_paginator("list_service_quotas").paginate(ServiceCode="ec2")
            quotas = (f"{each['QuotaCode']}: {each['QuotaName']}" for each in pages.search("Quotas[]"))
            self.seen.spot_quotas = sorted(quota for quota in quotas if re.search(r"\bP\d?\b.*Spot", quota))
