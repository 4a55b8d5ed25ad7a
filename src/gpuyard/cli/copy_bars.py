"""The progress bar of `gpuyard cp`. It fits 80 columns, and is shown only on a terminal."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from gpuyard.cli.output import progress_bars
from gpuyard.util.quantities import size_text


class _SpeedColumn(ProgressColumn):
    """Rich's own column has decimal units, beside sizes in binary ones."""

    def render(self, task: Task) -> Text:
        return Text(f"{size_text(task.speed)}/s" if task.speed else "", style="progress.data.speed")


@dataclass
class _Bar:
    progress: Progress
    task: TaskID
    files: int
    files_done: int = 0

    def add_bytes(self, size: int) -> None:
        self.progress.advance(self.task, size)

    def add_file(self) -> None:
        self.files_done += 1
        self.progress.update(self.task, files=f"{self.files_done:,}/{self.files:,}")


@contextlib.contextmanager
def copy_bar(title: str, *, files: int, size: int, done: int = 0) -> Iterator[_Bar]:
    """Implements `operations.files.copying.Bars`."""
    columns = TextColumn("{task.fields[files]}"), BarColumn(bar_width=None), DownloadColumn(binary_units=True)
    with progress_bars(*columns, _SpeedColumn(), TimeRemainingColumn()) as progress:
        yield _Bar(progress, progress.add_task(title, total=size, completed=done, files=f"0/{files:,}"), files)
