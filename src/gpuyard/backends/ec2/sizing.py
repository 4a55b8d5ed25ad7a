"""Works out how many of a pool's nodes a new job gets, and how many the pool then has."""

from __future__ import annotations

from dataclasses import dataclass

from gpuyard.state.job_records import Job
from gpuyard.state.records import PoolState
from gpuyard.state.table import Records
from gpuyard.util.errors import InputError
from gpuyard.util.wording import count


@dataclass(frozen=True)
class Sizes:
    """The numbers of nodes that matter to a new job."""

    job: int
    # What a job gets without `--nodes`.
    whole_pool: int
    # The size of the pool's Auto Scaling group, and whether the pool is about to lose those nodes.
    desired: int
    is_parking: bool

    @property
    def running(self) -> int:
        """The nodes that are paid for anyway."""
        return 0 if self.is_parking else self.desired

    @property
    def pool(self) -> int:
        """The pool's size under the job. It never shrinks, because someone may be working on any of its nodes."""
        return max(self.job, self.desired)

    @property
    def starts_nodes(self) -> bool:
        return self.job > self.running


def job_sizes(records: Records, pool: str, *, profile_nodes: int, desired: int, wanted: int | None) -> Sizes:
    """`desired` is the size of the pool's Auto Scaling group, and `wanted` is the value of `--nodes`."""
    state, last = records.get_if_readable(PoolState, pool), records.get_if_readable(Job, pool)
    # A pool that is up keeps the size that it was given, unless a job has started only a part of it.
    whole_pool = desired or profile_nodes
    if desired and state and last and last.pool_nodes and state.sized_at <= last.submitted_at:
        whole_pool = max(desired, last.pool_nodes)
    if wanted is not None and wanted > (most := max(whole_pool, profile_nodes)):
        raise InputError(
            f"--nodes: the pool {pool} has {count(most, 'node')}, and the job asks for {wanted}. Ask for {most} or "
            "fewer, or raise `nodes` in the profile and run `gpuyard up PROFILE`."
        )
    is_parking = state is not None and state.mode in ("stopping", "parking")
    return Sizes(wanted or whole_pool, whole_pool, desired, is_parking)
