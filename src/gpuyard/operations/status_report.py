"""The report of `gpuyard status`. The field names are the JSON that it prints with `--json`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from gpuyard.jobs.status import JobStatus

State = Literal["absent", "starting", "running", "parking", "parked", "releasing", "released", "failed"]


@dataclass(frozen=True)
class NodeStatus:
    id: str
    status: Literal["launching", "booting", "ready", "failed", "unknown", "terminating"]
    detail: str = ""
    warnings: list[str] = field(default_factory=list)
    activity: Literal["active", "setup", "idle", "unknown"] = "unknown"
    why: str = ""
    last_active: str | None = None


@dataclass(frozen=True)
class LastDecision:
    action: str
    rule: int | None
    reason: str
    at: str


@dataclass(frozen=True)
class NextAction:
    action: Literal["park", "wake", "release"]
    cause: str
    at: str


@dataclass(frozen=True)
class PoolStatus:
    name: str
    state: State
    instance_type: str
    purchase: str
    nodes: int
    desired: int
    ready: int
    reason: str
    hold_until: str | None
    decision: LastDecision | None
    next_action: NextAction | None
    instances: list[NodeStatus]
    # Its latest, which may have ended.
    job: JobStatus | None


@dataclass(frozen=True)
class SageMakerStatus:
    instance_type: str
    purchase: str
    nodes: int
    # Those that have not ended, or else the latest.
    jobs: list[JobStatus]
    # By the id of the job that left each.
    warm_pools: list[str]


@dataclass(frozen=True)
class SpendStatus:
    month: str
    usd: float
    hourly_usd: float
    cap_usd: float | None
    # The rate once every pool has the nodes that it has asked for, and no others.
    settled_hourly_usd: float = 0


@dataclass(frozen=True)
class ClusterStatus:
    name: str
    region: str
    state: State
    pools: list[PoolStatus] = field(default_factory=list)
    stacks: dict[str, str] = field(default_factory=dict)
    checkpoints: str | None = None
    file_system_id: str | None = None
    spend: SpendStatus | None = None
    dry_run: bool = False
    # What a release that is under way waits for.
    releasing: str | None = None
    next_action: NextAction | None = None
    problems: list[str] = field(default_factory=list)
    sagemaker: SageMakerStatus | None = None
