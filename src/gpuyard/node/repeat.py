"""Runs a step repeatedly on a background thread."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable


def repeat(
    step: Callable[[], None],
    seconds: Callable[[], float],
    wake_early: threading.Event | None = None,
    pause_after_failure: float = 0,
) -> None:
    """Starts a thread that calls `step` forever, and waits for `seconds()` between calls.

    Setting `wake_early` ends the wait. An exception is logged, unless it repeats the previous one, and the next wait is
    then at least `pause_after_failure`.
    """

    def loop() -> None:
        wake, last_problem = wake_early or threading.Event(), None
        while True:
            wake.clear()
            try:
                step()
                last_problem = None
            except Exception as error:
                if str(error) != last_problem:
                    name = step.__name__.strip("_")
                    print(f"{name} failed, and will be retried: {error!r}", file=sys.stderr, flush=True)
                last_problem = str(error)
            wake.wait(max(seconds(), 0 if last_problem is None else pause_after_failure))

    threading.Thread(target=loop, daemon=True).start()
