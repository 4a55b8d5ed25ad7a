"""What the state table holds. Times are seconds since 1970.

Users' clusters keep these across upgrades: add fields with defaults, and never rename or retype one. The first release
cannot read a new value of a Literal, and drops a new field when it rewrites the record, so losing one must be safe.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from gpuyard.hardware.purchase import PREPAID, Purchase
from gpuyard.util.codec import DISPLAY_ONLY

FORMAT = 1

# The nodes' role may write only the first two partitions, so nothing that runs on a node can steer the cluster.
NODE_PARTITION = "node"
JOB_PARTITION = "job"
CONTROL_PARTITION = "control"
# What no pass needs to read.
HISTORY_PARTITION = "history"
# The name of the records of which a cluster has one.
CLUSTER = "cluster"

HEARTBEAT_SECONDS = 15

# Why a pool is, or is to be, at zero nodes. With `block-start` it waits for its Capacity Block, and `job` is
# `run --park`. `retry` is only ever upcoming: the next wake for a job that waits.
Cause = Literal["hand", "deploy", "idle", "shortage", "cap", "uptime", "block-end", "block-start", "job", "retry"]
ASKED_FOR: tuple[Cause, ...] = ("hand", "job")
# A pool that is parked for one of these causes is woken again by teardown, so its job goes on waiting.
TEMPORARY_CAUSES: tuple[Cause, ...] = ("shortage", "block-start")

AWAITING_BLOCK = "it waits for its Capacity Block to begin"


@dataclass(frozen=True)
class Stored:
    """A record, or a part of one. What a later release has added to it survives a change made by this one."""

    unknown_fields: dict[str, Any] = field(default_factory=dict, kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class Record(Stored):
    partition: ClassVar[str] = CONTROL_PARTITION
    kind: ClassVar[str]

    name: str


@dataclass(frozen=True)
class PoolSettings(Record):
    """A pool as it was last deployed. It exists as long as the pool's Auto Scaling group does."""

    kind: ClassVar[str] = "pool-settings"

    group: str
    instance_type: str
    nodes: int
    purchase: Purchase
    reservation_id: str | None = None
    on_demand_nodes: int = 0
    # A node's hourly price: as the pool is bought, and in a spot pool's on-demand core.
    node_usd: float | None = None
    core_node_usd: float | None = None
    created_at: float = 0

    @property
    def prepaid(self) -> bool:
        return self.purchase in PREPAID

    def hourly_usd(self, nodes: int) -> float | None:
        core = min(nodes, self.on_demand_nodes)
        if (core and self.core_node_usd is None) or (nodes > core and self.node_usd is None):
            return None
        return core * (self.core_node_usd or 0) + (nodes - core) * (self.node_usd or 0)


@dataclass(frozen=True)
class StopRequest(Stored):
    """Asks a pool's nodes to save their work. Each answers by putting the id in its report."""

    id: str
    deadline: float
    reason: str


@dataclass(frozen=True)
class Upcoming:
    """What will happen if nothing changes."""

    cause: Cause
    at: float


@dataclass(frozen=True)
class Decision:
    # `stop` asks the nodes first, and `park` does not. `alert` keeps the pool and tells someone.
    action: Literal["keep", "alert", "stop", "park", "wake"]
    reason: str
    # One of the six rules, if any applied.
    rule: int | None = None
    cause: Cause | None = None
    at: float = 0
    upcoming: list[Upcoming] = field(default_factory=list)


@dataclass(frozen=True)
class PoolState(Record):
    """What has happened to a pool. It outlives deploys, releases and every node."""

    kind: ClassVar[str] = "pool"

    # `parking` is written before the group is set to zero, so that an interrupted pass keeps its reason.
    mode: Literal["up", "stopping", "parking", "parked"]
    since: float
    reason: str
    cause: Cause | None = None
    # The CloudFormation request that made the pool, so that its repetition or rollback can be told apart.
    created_by: str = ""
    hold_until: float = 0
    stop: StopRequest | None = None
    # The pool's clocks, which start afresh each time that it comes up.
    up_since: float = 0
    whole_at: float | None = None
    short_since: float | None = None
    active_at: float | None = None
    blind_since: float | None = None
    # When a long blind spell ended, and when a person last added nodes.
    sighted_at: float = 0
    grown_at: float = 0
    # For each node that has ever reported: the time on its last report, and when a pass first saw that report.
    heard: dict[str, list[float]] = field(default_factory=dict)
    decision: Decision | None = field(default=None, metadata=DISPLAY_ONLY)
    # When EC2's metrics first showed the unreadable nodes idle, and the warning went out.
    idle_by_metrics_since: float | None = None
    # A first deploy has asked for the pool, and it is to start when Lustre has imported the files in S3.
    awaits_import: bool = False

    def started(self, now: float, reason: str) -> PoolState:
        return replace(self._reset("up", now, reason, None), up_since=now, short_since=now)

    def parked(self, now: float, cause: Cause, reason: str) -> PoolState:
        return self._reset("parked", now, reason, cause)

    def stopping(self, decision: Decision, deadline: float) -> PoolState:
        """The state in which the pool's nodes are asked to save their work by the deadline."""
        request = StopRequest(f"{decision.at:.3f}", deadline, decision.reason)
        return replace(
            self, mode="stopping", since=decision.at, cause=decision.cause, reason=decision.reason, stop=request
        )

    def _reset(self, mode: Literal["up", "parked"], now: float, reason: str, cause: Cause | None) -> PoolState:
        kept: dict[str, Any] = {key: getattr(self, key) for key in ("created_by", "hold_until", "unknown_fields")}
        return type(self)(self.name, mode, now, reason, cause, **kept)


@dataclass(frozen=True)
class SubstitutePoolState(PoolState):
    """A pool's clocks while its own record cannot be read, so that the cap holds and that record is left as it is."""

    kind: ClassVar[str] = "pool-substitute"


@dataclass(frozen=True)
class PoolNotice(Record):
    """All that a pool's nodes are told. Small, since every node reads it with every heartbeat."""

    kind: ClassVar[str] = "notice"

    stop: StopRequest | None = None
    # For the nodes' terminals, by the event that each is about.
    messages: dict[str, str] = field(default_factory=dict)
    # How many nodes the pool asks for, by which they pace their requests to the table.
    nodes: int = 0


@dataclass(frozen=True)
class NodeReport(Record):
    """A node's heartbeat, under its instance id."""

    partition: ClassVar[str] = NODE_PARTITION
    kind: ClassVar[str] = "node"

    pool: str
    status: Literal["booting", "ready", "failed"]
    at: float
    detail: str = ""
    warnings: list[str] = field(default_factory=list)
    activity: Literal["active", "setup", "idle", "unknown"] = "unknown"
    # What the last work was, or which sensor cannot be read.
    why: str = ""
    # A length and not a time, so that it holds whatever the node's clock says. None if it has never worked.
    idle_seconds: float | None = None
    # The id of the stop request for which this node has saved its work.
    stopped_for: str | None = None


@dataclass(frozen=True)
class Spend(Record):
    kind: ClassVar[str] = "spend"

    month: str
    usd: float
    hourly_usd: float
    at: float
    cap_reached: bool = False
    # SageMaker's part of the rate. Its jobs are not counted by it, but by what each has cost, which is kept here.
    training_hourly_usd: float = 0
    counted: dict[str, float] = field(default_factory=dict)
    # How much of that was counted in earlier months.
    carried: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class LustreState(Record):
    kind: ClassVar[str] = "lustre"

    file_system_id: str
    client_group_id: str
    created_at: float
    hourly_usd: float | None = None
    writer_seen_at: float | None = None
    # When the export queue was seen empty after that writer had left.
    drained_at: float | None = None
    # What was logged before this is another file system's, or was set aside by a person. By the system clock.
    failures_cleared_at: float = 0
    export_events: list[str] = field(default_factory=lambda: ["NEW", "CHANGED"])
    # The links whose import from S3 has succeeded, or was accepted as it is.
    imported_links: list[str] = field(default_factory=list)
    # Why the other links' import failed. Kept here, since FSx forgets a task after two weeks.
    import_problem: str = ""
    # The task with which a command has tried that import again.
    import_retry_id: str | None = None
    # When a release last completed its proof of export. It holds until a writer is seen.
    proved_at: float | None = None


ReleasePhase = Literal["compute", "draining", "exporting", "restoring", "deleting", "done", "blocked", "cancelled"]


@dataclass(frozen=True)
class Release(Record):
    """The latest release, which takes many passes."""

    kind: ClassVar[str] = "release"

    phase: ReleasePhase
    started_at: float
    phase_since: float
    by_hand: bool = False
    # A person has accepted the loss of whatever is not exported.
    waived: bool = False
    # The file system that may be deleted: set only with proof of export, or with none needed.
    cleared_file_system_id: str | None = None
    # The events of each link whose automatic export is switched off for the export task.
    paused_exports: dict[str, list[str]] = field(default_factory=dict)
    task_id: str | None = None
    # How far the event log has been read.
    log_cursor: str | None = None
    waiting_for: str = ""
    problem: str = ""
    deletions_asked: int = 0
    deletion_asked_at: float = 0
    # Since when every attempt to go on has raised an error.
    failing_since: float | None = None
    # What kind of problem `problem` describes. Each kind raises its own alert. The first release leaves it empty.
    problem_kind: str = ""

    @property
    def under_way(self) -> bool:
        return self.phase not in ("done", "blocked", "cancelled")


@dataclass(frozen=True)
class SentAlerts(Record):
    """The events that people have been told of and that still last."""

    kind: ClassVar[str] = "alerts"

    keys: list[str] = field(default_factory=list)
    # For the alerts that are repeated: when each was last sent.
    sent_at: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Operation(Record):
    """A command that is changing the cluster's stacks. It renews this record, which lapses if the command dies."""

    kind: ClassVar[str] = "operation"

    holder: str
    command: str
    # By the system clock.
    until: float


@dataclass(frozen=True)
class TeardownHeartbeat(Record):
    """Written only by the teardown Lambda, as evidence that it runs and can reach the table."""

    kind: ClassVar[str] = "teardown-heartbeat"

    # By the system clock.
    at: float


@dataclass(frozen=True)
class LeaseRecord(Record):
    kind: ClassVar[str] = "lease"

    holder: str
    # By the system clock.
    until: float
