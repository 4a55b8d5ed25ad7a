"""Lets one pass or one person at a time act on a cluster.

A conditional write guards a record, but cannot guard the call to Auto Scaling or CloudFormation that follows it.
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

# Longer than the teardown function may run, and short enough that a crash does not cost the next pass.
LEASE_SECONDS = 50
LEASE_TIMEOUT_SECONDS = LEASE_SECONDS + 10
_MARGIN_SECONDS = 5
_POLL_SECONDS = 0.5


class BusyError(OperationError):
    """Someone else holds the lease, or has had the time to take it over."""


@dataclass(frozen=True)
class Lease:
    until: float
    clock: Clock

    def require(self) -> None:
        """Called before each change, for a holder that was suspended in between, as a laptop is."""
        if self.clock.now() > self.until - _MARGIN_SECONDS:
            raise BusyError("This took too long to be sure that nobody else has acted meanwhile. Try again.")


@contextlib.contextmanager
def lease(table: StateTable, timeout: float = LEASE_TIMEOUT_SECONDS, clock: Clock | None = None) -> Iterator[Lease]:
    clock = clock or Clock()
    give_up_at = clock.now() + timeout
    while (taken := _take(table, clock.now())) is None:
        if clock.now() >= give_up_at:
            raise BusyError("Another gpuyard is acting on this cluster. Try again in a minute.")
        clock.sleep(_POLL_SECONDS)
    records, record = taken
    try:
        yield Lease(record.until, clock)
    finally:
        # If this fails, the lease runs out by itself.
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
