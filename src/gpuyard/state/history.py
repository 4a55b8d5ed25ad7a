"""The records of jobs that no pass needs any more, and the index by which the latest of them are found quickly."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from gpuyard.state.records import HISTORY_PARTITION, Record
from gpuyard.state.table import R, StateTable


@dataclass(frozen=True)
class HistoryEntry(Record):
    """Points to a past job. Its name is `KIND/TIME/ID`, so DynamoDB keeps the entries in the order of submission."""

    partition: ClassVar[str] = HISTORY_PARTITION
    kind: ClassVar[str] = "by-time"


def with_entry(past_job: Record, submitted_at: float) -> list[Record]:
    """Returns what has to be written to put a job into the history: its entry in the index, and its own record."""
    return [HistoryEntry(f"{past_job.kind}/{submitted_at:016.3f}/{past_job.name}"), past_job]


def latest_past_jobs(table: StateTable, kind: type[R], number: int) -> list[R]:
    """Returns at least the `number` latest records of this kind, in no order, or all if there are no more."""
    entries = table.read_last(HistoryEntry, f"{kind.kind}/", number).names(HistoryEntry)
    if len(entries) < number:
        # The first release wrote no entries, so its jobs are among the latest.
        return table.read_named(kind, "").readable(kind)
    return table.get_many(kind, [entry.rpartition("/")[2] for entry in entries])
