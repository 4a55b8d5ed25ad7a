"""Lists the files in a folder that a job is writing to, and finds which of them are still open."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import stat
import time
from pathlib import Path

# If the kernel cannot tell, a file that has not changed for this long counts as closed.
_SETTLED_AFTER_SECONDS = 5


def scan(folder: Path) -> dict[str, os.stat_result]:
    """Returns the regular files and symbolic links in a folder, by their paths in it. Links are not followed."""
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
    """Returns whether a process has the file open for writing. Linux grants a read lease only if none has."""
    try:
        with file.open("rb") as reader:
            # A writer that opens the file in this instant causes a signal, and the default, SIGIO, would end the agent.
            fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(reader, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except (BlockingIOError, FileNotFoundError):
        return True
    except (AttributeError, OSError):
        return time.time() - status.st_mtime < _SETTLED_AFTER_SECONDS
    return False
