"""Emulates FSx's data repository tasks: imports and exports, which run one at a time on each file system."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from gpuyard.sandbox.context import Json, SandboxContext, new_id
from gpuyard.sandbox.protocol import ServiceError
from gpuyard.sandbox.settings import ACCOUNT

IMPORT = "IMPORT_METADATA_FROM_REPOSITORY"
EXPORT = "EXPORT_TO_REPOSITORY"
_UNFINISHED = ("PENDING", "EXECUTING", "CANCELING")
# An import that FSx starts by itself is not listed for this fraction of its duration. Every import is then PENDING for
# the same fraction.
_SHARE_BEFORE_START = 0.2


@dataclass(frozen=True)
class Outcome:
    """How many files a task processed, and the error if the entire task failed."""

    succeeded: int = 0
    failed: int = 0
    error: str | None = None


@dataclass
class Task:
    """A data repository task. `description` is what DescribeDataRepositoryTasks returns for it."""

    description: Json
    association_ids: list[str]
    request_token: str | None = None

    @property
    def lifecycle(self) -> str:
        return str(self.description["Lifecycle"])


class Tasks:
    """The data repository tasks of all file systems.

    The class is not thread-safe, so the caller holds a lock. The timestamps of tasks and associations are on the system
    clock.
    """

    def __init__(self, context: SandboxContext, run: Callable[[Task], Outcome]) -> None:
        self._context, self._run = context, run
        self._import_seconds = context.settings.durations.lustre_import / context.clock.pace
        self.by_id: dict[str, Task] = {}
        # The new associations whose first import task is not listed yet.
        self._awaiting_import: list[Json] = []

    def unfinished(self, file_system_id: str) -> list[Task]:
        return [
            task
            for task in self.by_id.values()
            if task.description["FileSystemId"] == file_system_id and task.lifecycle in _UNFINISHED
        ]

    def add(self, region: str, request: Json, association_ids: list[str]) -> Task:
        identifier = new_id("task")
        description = {
            **{key: value for key, value in request.items() if key != "ClientRequestToken"},
            "TaskId": identifier,
            "ResourceARN": f"arn:aws:fsx:{region}:{ACCOUNT}:task/{identifier}",
            "Lifecycle": "PENDING",
            "CreationTime": time.time(),
        }
        self.by_id[identifier] = Task(description, association_ids, request.get("ClientRequestToken"))
        return self.by_id[identifier]

    def schedule_first_import(self, association: Json) -> None:
        self._awaiting_import.append(association)

    def cancel_first_import(self, association_id: str) -> None:
        self._awaiting_import = [
            association for association in self._awaiting_import if association["AssociationId"] != association_id
        ]

    def cancel(self, task: Task) -> None:
        if task.lifecycle not in _UNFINISHED:
            raise ServiceError("DataRepositoryTaskEnded", "The task could not be canceled because it has already ended")
        task.description["Lifecycle"] = "CANCELING"

    def advance(self) -> None:
        """Lists the first imports that are due, and moves each file system's oldest unfinished task forward."""
        now = time.time()
        listed_after = self._import_seconds * _SHARE_BEFORE_START
        for association in [
            association for association in self._awaiting_import if now >= association["CreationTime"] + listed_after
        ]:
            self.cancel_first_import(association["AssociationId"])
            request = {
                "Type": IMPORT,
                "FileSystemId": association["FileSystemId"],
                "Paths": [association["DataRepositoryPath"]],
                "Report": {"Enabled": False},
            }
            self.add(association["ResourceARN"].split(":")[3], request, [association["AssociationId"]])
        for task in self.by_id.values():
            if task.lifecycle == "CANCELING":
                task.description.update(Lifecycle="CANCELED", EndTime=now)
            elif task.lifecycle in _UNFINISHED and task is self.unfinished(task.description["FileSystemId"])[0]:
                self._advance(task, now)

    def _advance(self, task: Task, now: float) -> None:
        described, importing = task.description, task.description["Type"] == IMPORT
        duration = self._import_seconds if importing else 0
        if task.lifecycle == "PENDING" and now >= described["CreationTime"] + duration * _SHARE_BEFORE_START:
            described.update(Lifecycle="EXECUTING", StartTime=now)
        if task.lifecycle == "PENDING" or now < described["StartTime"] + duration * (1 - 2 * _SHARE_BEFORE_START):
            return
        fault = "import" if importing else "export-task"
        if self._context.is_held(fault):
            return
        injected = self._context.injected_failure(fault)
        outcome = Outcome(error=injected) if injected else self._run(task)
        total = outcome.succeeded + outcome.failed
        described["EndTime"] = now
        described["Status"] = {
            "TotalCount": total,
            "SucceededCount": outcome.succeeded,
            "FailedCount": outcome.failed,
            "LastUpdatedTime": now,
        }
        if outcome.error or outcome.failed:
            message = outcome.error or f"{outcome.failed} of {total} files could not be processed."
            described.update(Lifecycle="FAILED", FailureDetails={"Message": message})
        else:
            described["Lifecycle"] = "SUCCEEDED"
