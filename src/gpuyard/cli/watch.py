"""Keeps the live view of `gpuyard status --watch` on the screen."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from rich.live import Live
from rich.text import Text

from gpuyard.aws.errors import describe_problem, is_from_aws
from gpuyard.cli.output import rich_console, styled
from gpuyard.cli.reports.live_view import Reading, live_view
from gpuyard.operations.status_report import ClusterStatus
from gpuyard.util.clock import Clock
from gpuyard.util.errors import OperationError


def watch_cluster(read: Callable[[], ClusterStatus], clock: Clock, seconds: float) -> NoReturn:
    """Reads the status every `seconds` and shows it, until Ctrl-C. Only an error in the first reading is raised."""
    reading = Reading(read(), clock.now())
    console = rich_console(stderr=False)

    def draw() -> Text:
        view = live_view(reading, clock.now(), console.width, console.height)
        return Text.from_ansi(styled(view, sys.stdout))

    # Without this, `kill` or `timeout` would leave the terminal on the view's screen, with no cursor.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # Rich draws from a thread of its own, so the view follows the window's size and shows its age while AWS is slow.
    with Live(console=console, screen=True, refresh_per_second=1, get_renderable=draw) as live:
        while True:
            live.refresh()
            clock.sleep(seconds)
            try:
                reading = Reading(read(), clock.now())
            except Exception as error:
                if not (is_from_aws(error) or isinstance(error, OperationError)):
                    raise
                reading = replace(reading, error=describe_problem(error))
