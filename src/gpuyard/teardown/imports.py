"""Finds out whether Lustre has imported the list of files from S3.

FSx imports each data repository association in a task that begins only after CloudFormation has created the
association. A job that started before the task's end would train on part of a dataset, or find no checkpoint.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuyard.aws.fsx import Association, FileSystems, Task
from gpuyard.state.records import LustreState
from gpuyard.util.durations import MINUTE

# FSx's guide says that the task starts once the association is available. This timeout covers a task that is never
# listed. It counts from the request for the association, so it includes the minutes that FSx takes to create one.
_TASK_APPEARS_WITHIN = 45 * MINUTE


@dataclass(frozen=True)
class ImportStatus:
    """The state of a file system's import: in progress, failed or complete."""

    # The file system's record, updated with the import's result.
    lustre: LustreState
    waiting_for: str | None = None

    @property
    def problem(self) -> str | None:
        return None if self.waiting_for else self.lustre.import_problem or None

    @property
    def obstacle(self) -> str | None:
        """Why no node should start yet."""
        return self.waiting_for or self.problem


def pending_associations(lustre: LustreState, associations: Sequence[Association]) -> list[Association]:
    """Returns the data repository associations whose import has neither succeeded nor been accepted."""
    return [association for association in associations if association.id not in lustre.imported_links]


def broken_association(associations: Sequence[Association]) -> Association | None:
    """Returns the first data repository association that has failed or is misconfigured."""
    return next(
        (association for association in associations if association.lifecycle in ("FAILED", "MISCONFIGURED")), None
    )


def import_status(file_systems: FileSystems, lustre: LustreState, associations: Sequence[Association]) -> ImportStatus:
    """Reads FSx's import tasks, and returns the state of the import."""
    if not (pending := pending_associations(lustre, associations)):
        # An association whose import failed may have been removed since, so clear the problem.
        return ImportStatus(replace(lustre, import_problem="", import_retry_id=None))
    # A task does not name its association, so the two are matched by age and by count.
    oldest = max(association.age for association in pending) + MINUTE
    tasks = [task for task in file_systems.tasks(lustre.file_system_id) if task.is_import and task.age <= oldest]
    if running := next((task for task in tasks if task.is_running), None):
        return ImportStatus(lustre, f"Lustre is importing the list of files from S3 ({running.id})")
    if len(tasks) < len(pending):
        if any(
            association.lifecycle == "CREATING" or association.age < _TASK_APPEARS_WITHIN for association in pending
        ):
            return ImportStatus(lustre, "Lustre has not begun to import the list of files from S3")
        if broken := broken_association(pending):
            problem = (
                f"The data repository association of /fsx/{broken.folder} is {broken.lifecycle}, "
                "and FSx lists no import from S3 for it"
            )
            return ImportStatus(replace(lustre, import_problem=problem))
    retry = next((task for task in tasks if task.id == lustre.import_retry_id), None)
    # A retry takes the place of the tasks before it.
    counted = [task for task in tasks if retry is None or task.age <= retry.age]
    if failed := next((task for task in counted if task.lifecycle != "SUCCEEDED"), None):
        return ImportStatus(replace(lustre, import_problem=_failure_text(failed)))
    if lustre.import_problem and retry is None:
        return ImportStatus(lustre)
    return ImportStatus(as_imported(lustre, associations))


def as_imported(lustre: LustreState, associations: Sequence[Association]) -> LustreState:
    """Returns the record with all these data repository associations marked as imported."""
    return replace(
        lustre,
        imported_links=sorted(association.id for association in associations),
        import_problem="",
        import_retry_id=None,
    )


def _failure_text(task: Task) -> str:
    text = f"Lustre's import from S3 ({task.id}) ended as {task.lifecycle} with {task.failed_files or 0} failed files"
    return f"{text}: {task.message.rstrip('.')}" if task.message else text
