"""Whether Lustre shows all the files that are in S3.

FSx imports a link's listing in a task that begins only after CloudFormation has finished with the link. A job that
started before its end would train on part of a dataset, or find no checkpoint.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuyard.aws.fsx import Association, FileSystems, Task
from gpuyard.state.records import LustreState
from gpuyard.util.durations import MINUTE

# FSx's guide says that the task starts once the link is available. This bounds the wait for one that is never listed.
# It counts from the request for the link, and so must cover the minutes that FSx takes to create that.
_TASK_APPEARS_WITHIN = 45 * MINUTE


@dataclass(frozen=True)
class ImportStatus:
    # The file system's record, with what has been learnt.
    lustre: LustreState
    waiting_for: str | None = None

    @property
    def problem(self) -> str | None:
        return None if self.waiting_for else self.lustre.import_problem or None

    @property
    def obstacle(self) -> str | None:
        """Why no node should start yet."""
        return self.waiting_for or self.problem


def pending_links(lustre: LustreState, links: Sequence[Association]) -> list[Association]:
    return [link for link in links if link.id not in lustre.imported_links]


def broken_link(links: Sequence[Association]) -> Association | None:
    return next((link for link in links if link.lifecycle in ("FAILED", "MISCONFIGURED")), None)


def import_status(file_systems: FileSystems, lustre: LustreState, links: Sequence[Association]) -> ImportStatus:
    if not (pending := pending_links(lustre, links)):
        # A link whose import failed may have been removed since.
        return ImportStatus(replace(lustre, import_problem="", import_retry_id=None))
    # A task does not name its link, so tasks and links are matched by their age and their number.
    oldest = max(link.age for link in pending) + MINUTE
    tasks = [task for task in file_systems.tasks(lustre.file_system_id) if task.is_import and task.age <= oldest]
    if running := next((task for task in tasks if task.is_running), None):
        return ImportStatus(lustre, f"Lustre is importing the list of files from S3 ({running.id})")
    if len(tasks) < len(pending):
        if any(link.lifecycle == "CREATING" or link.age < _TASK_APPEARS_WITHIN for link in pending):
            return ImportStatus(lustre, "Lustre has not begun to import the list of files from S3")
        if broken := broken_link(pending):
            problem = f"The link of /fsx/{broken.folder} is {broken.lifecycle}, and FSx lists no import from S3 for it"
            return ImportStatus(replace(lustre, import_problem=problem))
    retry = next((task for task in tasks if task.id == lustre.import_retry_id), None)
    # A retry takes the place of the tasks before it.
    counted = [task for task in tasks if retry is None or task.age <= retry.age]
    if failed := next((task for task in counted if task.lifecycle != "SUCCEEDED"), None):
        return ImportStatus(replace(lustre, import_problem=_failure_text(failed)))
    if lustre.import_problem and retry is None:
        return ImportStatus(lustre)
    return ImportStatus(as_imported(lustre, links))


def as_imported(lustre: LustreState, links: Sequence[Association]) -> LustreState:
    return replace(lustre, imported_links=sorted(link.id for link in links), import_problem="", import_retry_id=None)


def _failure_text(task: Task) -> str:
    text = f"Lustre's import from S3 ({task.id}) ended as {task.lifecycle} with {task.failed_files or 0} failed files"
    return f"{text}: {task.message.rstrip('.')}" if task.message else text
