"""Uses Linux's inotify to find which files in a folder were renamed into place, alone or with their folder.

A file's timestamps rarely show this, because its last write and its rename mostly fall in one tick of the kernel's
clock.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import struct
import sys
import threading
from pathlib import Path

from gpuyard.node.checkpoints.files import regular_files

_CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x8, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _WATCH_GONE, _DO_NOT_FOLLOW, _IS_FOLDER = 0x4000, 0x8000, 0x2000000, 0x40000000
_WANTED = _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _DO_NOT_FOLLOW
# An inotify event holds the watch, the mask, a cookie and the length of the name that follows.
_EVENT = struct.Struct("iIII")
_CLOSED_NOTICED_AFTER_SECONDS = 10


class RenameWatcher:
    """Watches a folder and its subfolders for renames.

    It can miss a rename, as in a new folder's first instant or on a system without inotify, but never invents one.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._libc = folder, ctypes.CDLL(None)
        self._names: set[str] = set()
        self._prefixes: dict[int, str] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._queue: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if sys.platform == "linux" else -1
        if self._queue >= 0:
            self._watch("")
            threading.Thread(target=self._listen, daemon=True).start()

    def names(self) -> set[str]:
        """Returns the renamed files that have not been written to since, unless the writer still has them open."""
        with self._lock:
            self._read()
            return set(self._names)

    def close(self) -> None:
        self._closed.set()

    def _listen(self) -> None:
        while not self._closed.is_set():
            select.select([self._queue], [], [], _CLOSED_NOTICED_AFTER_SECONDS)
            with self._lock:
                self._read()
        with self._lock:
            os.close(self._queue)
            self._queue = -1

    def _watch(self, prefix: str) -> None:
        """Watches a folder and its subfolders. A renamed folder keeps its watch, which gets the new name here."""
        watch = self._libc.inotify_add_watch(self._queue, os.fsencode(self._folder / prefix), _WANTED)
        if watch >= 0:
            self._prefixes[watch] = prefix
            with contextlib.suppress(OSError), os.scandir(self._folder / prefix) as entries:
                for entry in (entry for entry in entries if entry.is_dir(follow_symlinks=False)):
                    self._watch(f"{prefix}{entry.name}/")

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._queue >= 0:
                events, start = os.read(self._queue, 65536), 0
                while start < len(events):
                    watch, mask, _, length = _EVENT.unpack_from(events, start)
                    start += _EVENT.size + length
                    self._handle_event(watch, mask, os.fsdecode(events[start - length : start].rstrip(b"\0")))

    def _handle_event(self, watch: int, mask: int, entry: str) -> None:
        if mask & _OVERFLOW:
            self._names.clear()
            self._watch("")
        elif mask & _WATCH_GONE:
            self._prefixes.pop(watch, None)
        elif watch in self._prefixes:
            name = self._prefixes[watch] + entry
            if not mask & _IS_FOLDER:
                (self._names.add if mask & _MOVED_TO else self._names.discard)(name)
                return
            self._names = {each for each in self._names if not each.startswith(f"{name}/")}
            if mask & (_CREATE | _MOVED_TO):
                self._watch(f"{name}/")
            if mask & _MOVED_TO:
                with contextlib.suppress(OSError):
                    self._names |= {f"{name}/{each}" for each in regular_files(self._folder / name)}
            elif mask & _MOVED_FROM:
                self._prefixes = {key: each for key, each in self._prefixes.items() if not each.startswith(f"{name}/")}
