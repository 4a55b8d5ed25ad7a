"""What the state table holds about jobs. As in `cluster.records`, fields may be added but never changed.

A person writes the `Job`, and the nodes write how it goes. So a job runs on with neither a laptop nor the function.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from gpuyard.state.records import HISTORY_PARTITION, JOB_PARTITION, Record, Stored
from gpuyard.util.durations import DAY, HOUR

# For the nodes' records, counted from their last change. A job's result is copied out of them.
KEPT_FOR = 365 * DAY
STALL_ALERT_AFTER = HOUR
CANCELLED = "cancelled by hand"

# `stopped` is by a park, which neither the script nor its owner need have wanted.
Outcome = Literal["succeeded", "failed", "cancelled", "stopped"]


@dataclass(frozen=True)
class Storage(Stored):
    bucket: str
    prefix: str
    lustre: bool = False
    # Whether a file that the script deletes is deleted in the bucket too.
    deletions: bool = False
    # S3 URIs by name.
    datasets: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class JobSpec(Stored):
    name: str
    # What follows `python`.
    command: list[str]
    code_key: str
    storage: Storage
    env: dict[str, str] = field(default_factory=dict)
    # ARNs by variable. The values are fetched on the node, and never written anywhere.
    secrets: dict[str, str] = field(default_factory=dict)
    image: str | None = None
    # Jobs with the same key can share one environment. None without a requirements.txt.
    environment_key: str | None = None
    park: bool = False
    stall_timeout: float | None = None
    # Where the last run was on SageMaker: when that began, by the system clock.
    imported_since: float | None = None


@dataclass(frozen=True)
class Failure(Stored):
    """How a rank ended badly, or with no rank, whatever else on its node did."""

    status: int
    # When it seems to have gone wrong, by the system clock.
    at: float
    lines: list[str]
    rank: int | None = None
    node: str = ""


@dataclass(frozen=True)
class Result(Stored):
    outcome: Outcome
    reason: str
    at: float
    attempts: int = 0
    failure: Failure | None = None
    over_tcp: bool = False


@dataclass(frozen=True)
class Cancel(Stored):
    at: float
    grace: float


@dataclass(frozen=True)
class Job(Record):
    """A pool's latest job, under the pool's name. That there is one record is what makes it one job."""

    kind: ClassVar[str] = "job"

    id: str
    pool: str
    spec: JobSpec
    nodes: int
    grace: float
    submitted_at: float
    cancel: Cancel | None = None
    result: Result | None = None
    # Whether `spec.park` has been dealt with.
    parked: bool = False
    # When each bad node was given up.
    replaced: dict[str, float] = field(default_factory=dict)
    # How often the pool has been woken for one attempt, and for which.
    wakes: int = 0
    woken_for: int = 0


@dataclass(frozen=True)
class PastJob(Job):
    """A job that another has followed, under its id."""

    partition: ClassVar[str] = HISTORY_PARTITION


@dataclass(frozen=True)
class PoolTopology(Record):
    """A pool's nodes, for the job's leader, whose role cannot ask EC2."""

    kind: ClassVar[str] = "placement"

    # Each node's switches, from the top down; empty where EC2 does not say.
    paths: dict[str, list[str]]
    has_topology: bool


# In the order in which they explain an attempt's end.
Interruption = Literal["cancel", "stop", "spot", "unfit", "lost", "stall", "failure"]


@dataclass(frozen=True)
class Progress(Record):
    """Where a job stands, under its id. Written by whichever node leads, and read by all."""

    partition: ClassVar[str] = JOB_PARTITION
    kind: ClassVar[str] = "progress"

    leader: str = ""
    # By the leader's system clock. Only that it changes matters to the nodes.
    beat: float = 0
    attempt: int = 1
    # While `saving` the workers have been signalled, and while `killing` they get no more time.
    phase: Literal["waiting", "running", "saving", "killing"] = "waiting"
    since: float = 0
    reason: str = ""
    roster: str = ""
    # Tells a node that cannot get ready whether the fault is its own.
    any_ready: bool = False
    causes: list[Interruption] = field(default_factory=list)
    # Why the attempt before this one ended.
    last_end: str = ""
    # Attempts in a row without a new checkpoint, and the times of the last day's failures of the script.
    fruitless: int = 0
    failed_at: list[float] = field(default_factory=list)
    # Every node has uploaded the files that it had at this time, by the system clock.
    saved_through: float = 0
    stalled_since: float | None = None
    over_tcp: bool = False
    saving_problem: str = ""
    result: Result | None = None

    @property
    def attempts(self) -> int:
        """How many have begun."""
        return self.attempt - (self.phase == "waiting")

    def ending(self, outcome: Outcome, reason: str, now: float, failure: Failure | None = None) -> Result:
        return Result(outcome, reason, now, self.attempts, failure, self.over_tcp)


@dataclass(frozen=True)
class JobSnapshot:
    """A job and its progress, as they were read."""

    job: Job
    progress: Progress

    @property
    def result(self) -> Result | None:
        return self.job.result or self.progress.result

    @property
    def over_tcp(self) -> bool:
        return self.result.over_tcp if self.result else self.progress.over_tcp

    @property
    def is_live(self) -> bool:
        return self.result is None

    def ended(self, outcome: Outcome, reason: str, now: float) -> JobSnapshot:
        return JobSnapshot(replace(self.job, result=self.progress.ending(outcome, reason, now)), self.progress)


@dataclass(frozen=True)
class Roster(Record):
    """An attempt's nodes in the order of their ranks. Apart from `Progress`, which must stay small."""

    partition: ClassVar[str] = JOB_PARTITION
    kind: ClassVar[str] = "roster"

    nodes: list[str]
    address: str
    port: int


@dataclass(frozen=True)
class RunnerReport(Record):
    """What one node does for one job, under `JOB/INSTANCE`."""

    partition: ClassVar[str] = JOB_PARTITION
    kind: ClassVar[str] = "runner"

    address: str
    # By the system clock.
    at: float = 0
    attempt: int = 0
    # `broken` cannot make the job's environment. `exited` has also uploaded what there was to upload.
    state: Literal["preparing", "broken", "ready", "running", "exited"] = "preparing"
    detail: str = ""
    started: bool = False
    # Why the node wants the attempt to end.
    interruption: Interruption | None = None
    failure: Failure | None = None
    # Whether every rank here ended with 0 of its own accord.
    finished: bool = False
    # Whether no rank here was cut off, so that its files are whole.
    orderly: bool = False
    checkpointed: bool = False
    quiet_seconds: float = 0
    saved_through: float = 0
    saving_problem: str = ""
    over_tcp: bool = False
    # Whether text was left out to keep the record small. The node sends all of it once `Progress.reason` names it.
    shortened: bool = False

    @property
    def node(self) -> str:
        return self.name.rpartition("/")[2]
