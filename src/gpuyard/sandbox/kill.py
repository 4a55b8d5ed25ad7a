"""Kills the processes that have a given environment variable, as stopping a control group would.

Run it as `kill.py NAME=VALUE`. Process groups are not enough, because torchrun gives each worker its own session. The
script imports nothing from gpuyard, so that it starts quickly.
"""

from __future__ import annotations

import contextlib
import os
import sys

import psutil


def marked(name: str, value: str) -> list[psutil.Process]:
    """Lists the other processes whose environment has this variable with this value."""
    processes = psutil.process_iter(["environ"])
    return [each for each in processes if (each.info["environ"] or {}).get(name) == value and each.pid != os.getpid()]


def kill_marked(name: str, value: str) -> None:
    """Kills the processes that `marked` finds, until none is left."""
    # The search is repeated, because a process may have forked meanwhile. All processes are suspended before any is
    # killed, so that none sees another die.
    while processes := marked(name, value):
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    act(process)


if __name__ == "__main__":
    kill_marked(*sys.argv[1].split("=", 1))
