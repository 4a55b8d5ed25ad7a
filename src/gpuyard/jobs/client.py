"""The `JobClient` interface: all that the commands know of a backend. The implementations are in `gpuyard.backends`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from gpuyard.cluster.handle import ClusterHandle
from gpuyard.jobs.handover import EarlierRun
from gpuyard.jobs.logs import LogReader
from gpuyard.jobs.request import Request
from gpuyard.jobs.status import JobStatus
from gpuyard.profile import Profile
from gpuyard.state.table import Records, UnreadableRecordError


@dataclass(frozen=True)
class Target:
    """The options of `gpuyard run` that say where on a backend the job is to run."""

    pool: str | None = None
    # Reads the profile file by which the cluster was named, if it was. That file may have edits that need no deploy.
    read_edited_profile: Callable[[], Profile | None] = lambda: None


@dataclass(frozen=True)
class Purchase:
    """What a job would start paying for, to which the user must agree first."""

    question: str
    # The cluster's profile, cut down to the pools or the SageMaker instances that would start.
    profile: Profile


@dataclass(frozen=True)
class JobPlan:
    """A job that has passed a backend's checks. Each backend extends this with what its `submit` needs."""

    request: Request
    warnings: Sequence[str]
    # None if the job would use nodes that are running anyway.
    purchase: Purchase | None
    # Who submits the job.
    owner: str | None = field(default=None, kw_only=True)
    # After `--fresh`: the folder under the cluster's prefix to which the earlier checkpoints were moved.
    moved_aside: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class JobList:
    """The jobs that could be read, oldest first, and the errors of those that could not."""

    jobs: Sequence[JobStatus]
    unreadable: Sequence[UnreadableRecordError] = ()


@dataclass(frozen=True)
class History:
    """Which past jobs a command needs: by default all. A backend may give more, but thousands take long to read."""

    # Only so many of the latest.
    latest: int | None = None
    # Only the job with this id, or the jobs with this name.
    name_or_id: str | None = None


@dataclass(frozen=True)
class IdleCost:
    """What nodes have cost while no job had them."""

    cost_usd: float = 0
    # Whether a price was unknown for some of that time.
    is_lower_bound: bool = False


Plan = TypeVar("Plan", bound=JobPlan)


class JobClient(ABC, Generic[Plan]):
    """One backend's jobs on one cluster, as a person submits and follows them."""

    def __init__(self, cluster: ClusterHandle) -> None:
        self.cluster = cluster

    @abstractmethod
    def is_deployed(self) -> bool:
        """Whether the cluster's profile has this backend. Without `--on`, the first one that it has runs the job."""

    @abstractmethod
    def dry_run(self, request: Request, target: Target) -> dict[str, Any]:
        """What `submit` would send to the backend, for `--dry-run`. Raises InputError if there is no such thing."""

    @abstractmethod
    def plan(self, request: Request, target: Target) -> Plan:
        """Raises for whatever would refuse the job. It uploads nothing, and starts nothing."""

    @abstractmethod
    def submit(self, plan: Plan, earlier: EarlierRun | None, *, may_purchase: bool) -> JobStatus:
        """Uploads the code and starts the job. The checks are repeated under the lease, since time has passed.

        `earlier` is the last run of this name, on any backend. `may_purchase` is false unless the user has agreed to
        pay for more nodes, or has given `--yes`.
        """

    @abstractmethod
    def list(self, control: Records, now: float, history: History | None) -> JobList:
        """The backend's jobs. Without history, only live and recent ones, which the control records name."""

    @abstractmethod
    def get(self, job: JobStatus) -> JobStatus:
        """The present status of a job that `submit` or `list` has returned."""

    @abstractmethod
    def cancel(self, job: JobStatus, *, at_once: bool) -> None:
        """Asks a job to end, and does not wait for that. A job that has ended is left as it is."""

    @abstractmethod
    def logs(self, job: JobStatus, node: int | None = None, since: float = 0) -> LogReader:
        """A reader of the job's output from the time `since`: that of all nodes, or of the node with this rank."""

    def idle_costs(self, control: Records) -> Sequence[IdleCost]:
        """What the backend's nodes have cost beside its jobs' `cost_usd`, since the cluster was deployed."""
        return ()

    def direct_upload_start(self, job: JobStatus) -> float | None:
        """When a job began writing its checkpoints straight to S3, on a backend that never writes them to Lustre."""
        return None
