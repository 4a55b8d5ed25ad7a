"""The cluster's lock, called the lease. It lets one pass or one command at a time act on the cluster.

A conditional write protects a record, but not the call to Auto Scaling or CloudFormation that follows it.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from botocore.exceptions import BotoCoreError, ClientError

from gpuyard.state.records import CLUSTER, LeaseRecord
from gpuyard.state.table import ConflictError, Records, StateTable, UnreadableRecordError, explaining_a_missing_table
from gpuyard.util.clock import Clock
from gpuyard.util.errors import OperationError

# The lease outlasts the teardown Lambda's timeout, but expires in time for the next pass after a crash.
LEASE_SECONDS = 50
LEASE_TIMEOUT_SECONDS = LEASE_SECONDS + 10
_MARGIN_SECONDS = 5
_POLL_SECONDS = 0.5


class BusyError(OperationError):
    """Someone else holds the lease, or it has expired and someone else may have taken it."""


@dataclass(frozen=True)
class Lease:
    """A lease that this process has taken."""

    until: float
    clock: Clock

    def require(self) -> None:
        """Raises BusyError if the lease is about to expire. Call it before each change: a laptop may have slept."""
        if self.clock.now() > self.until - _MARGIN_SECONDS:
            raise BusyError("The cluster lock expired before the change was made. Run the command again.")


@contextlib.contextmanager
def lease(table: StateTable, timeout: float = LEASE_TIMEOUT_SECONDS, clock: Clock | None = None) -> Iterator[Lease]:
    """Holds the lease during the block. Raises BusyError if it cannot be taken within `timeout` seconds."""
    clock = clock or Clock()
    give_up_at = clock.now() + timeout
    while (taken := _take(table, clock.now())) is None:
        if clock.now() >= give_up_at:
            raise BusyError("Another gpuyard process holds the cluster lock. Try again in a minute.")
        clock.sleep(_POLL_SECONDS)
    records, record = taken
    try:
        yield Lease(record.until, clock)
    finally:
        # If this fails, the lease expires by itself.
        with contextlib.suppress(ConflictError, BotoCoreError, ClientError):
            records.save(LeaseRecord(CLUSTER, record.holder, 0))


def _take(table: StateTable, now: float) -> tuple[Records, LeaseRecord] | None:
    with explaining_a_missing_table(table.name):
        records = table.read_one(LeaseRecord, CLUSTER)
    with contextlib.suppress(UnreadableRecordError):
        held = records.get(LeaseRecord, CLUSTER)
        # A lease that ends far ahead was written by a wrong clock, and must not stop teardown until then.
        if held and now < held.until < now + 10 * LEASE_SECONDS:
            return None
    record = LeaseRecord(CLUSTER, secrets.token_hex(8), now + LEASE_SECONDS)
    try:
        records.save(record)
    except ConflictError:
        return None
    return records, record
