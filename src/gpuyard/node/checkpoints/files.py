"""What is in a folder that a job is writing to."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import stat
import time
from pathlib import Path

# Where the kernel cannot say, a file that has been left alone for this long counts as closed.
_SETTLED_AFTER_SECONDS = 5


def scan(folder: Path) -> dict[str, os.stat_result]:
    """Regular files and links, by their paths in the folder. Links are not followed."""
    found, pending = {}, [""]
    while pending:
        parent = pending.pop()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder / parent) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{parent}{entry.name}/")
                elif entry.is_file(follow_symlinks=False) or entry.is_symlink():
                    with contextlib.suppress(FileNotFoundError):
                        found[parent + entry.name] = entry.stat(follow_symlinks=False)
    return found


def regular_files(folder: Path) -> dict[str, os.stat_result]:
    return {name: status for name, status in scan(folder).items() if stat.S_ISREG(status.st_mode)}


def is_being_written(file: Path, status: os.stat_result) -> bool:
    """Linux grants a read lease only on a file that nobody has open for writing."""
    try:
        with file.open("rb") as reader:
            # A writer that opens it in this instant causes a signal, and the usual one would end the agent.
            fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(reader, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except (BlockingIOError, FileNotFoundError):
        return True
    except (AttributeError, OSError):
        return time.time() - status.st_mtime < _SETTLED_AFTER_SECONDS
    return False
