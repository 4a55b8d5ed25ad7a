"""What must be true before a file system may be deleted. Pure."""

from __future__ import annotations

from collections.abc import Sequence

from gpuyard.state.records import LustreState, Release
from gpuyard.teardown.cloud import Association, ExportTask
from gpuyard.teardown.observe import Reports
from gpuyard.util.durations import HOUR
from gpuyard.util.names import EXPORTED_FOLDERS


def never_written(lustre: LustreState, reports: Reports) -> bool:
    """Neither a pass nor a node's own report has ever shown a node beside this file system."""
    if lustre.writer_seen_at is not None or reports.damaged or not reports.readable:
        return False
    return all(report.at < lustre.created_at - HOUR for report in reports.by_instance.values())


def exporting_links(links: Sequence[Association]) -> list[Association]:
    return [link for link in links if link.folder in EXPORTED_FOLDERS]


def link_problem(links: Sequence[Association]) -> str | None:
    lifecycles = {link.folder: link.lifecycle for link in links}
    for folder in EXPORTED_FOLDERS:
        if (lifecycle := lifecycles.get(folder, "missing")) != "AVAILABLE":
            return f"the link of /fsx/{folder} to S3 is {lifecycle.lower()}"
    return None


def task_problem(task: ExportTask) -> str | None:
    """For a task that has ended."""
    if task.lifecycle == "SUCCEEDED" and not task.failed_files:
        return None
    return f"the export task {task.lifecycle.lower()} with {task.failed_files or 0} failed files. {task.message}".strip(
        ". "
    )


def still_proved(lustre: LustreState) -> bool:
    """Whether an earlier release completed its proof, and no writer has been seen since."""
    return lustre.proved_at is not None and (lustre.writer_seen_at or 0) < lustre.proved_at


def is_cleared(release: Release | None, file_system_id: str) -> bool:
    return release is not None and release.phase == "deleting" and release.cleared_file_system_id == file_system_id
