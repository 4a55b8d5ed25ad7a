"""What earlier runs of the same `cp` have achieved: the files that are complete, and the parts of those that are not.

It is a file of JSON lines in the user's cache folder, to which each step is added as it happens, so that it survives a
kill. Losing it only costs time.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from gpuyard.node.checkpoints.states import digest
from gpuyard.util.errors import OperationError


def local_version(status: os.stat_result) -> str:
    """Identifies a version of a local file. A program can set the time of a write, but not that of a change."""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


@dataclass
class Unfinished:
    """A large file that is partly copied. `handle` is its multipart upload's id, or the name of its partial file."""

    source_version: str
    handle: str
    # The ETag and the checksum of each part that has arrived, by its number. A download has neither.
    parts: dict[int, Sequence[str]] = field(default_factory=dict)


class Journal:
    """The journal of one source and target. Files are named relative to those."""

    def __init__(self, name: str) -> None:
        self.name = name
        # The versions of each file's source and target, when the two were known to be equal.
        self.copied: dict[str, tuple[str, str]] = {}
        self.unfinished: dict[str, Unfinished] = {}
        self._stream: TextIO | None = None

    def begin(self, name: str, source_version: str, handle: str) -> Unfinished:
        self._add("begun", name, source_version, handle)
        return self.unfinished[name]

    def add_part(self, name: str, number: int, *receipt: str) -> None:
        self._add("part", name, number, *receipt)

    def end(self, name: str) -> None:
        self._add("ended", name)

    def add_copy(self, name: str, source_version: str, target_version: str) -> None:
        self._add("copied", name, source_version, target_version)

    def _add(self, *record: object) -> None:
        self._apply(list(record))
        if self._stream:
            self._stream.write(json.dumps(record) + "\n")

    def _apply(self, record: Any) -> None:
        match record:
            case ["begun", str(name), str(source_version), str(handle)]:
                self.unfinished[name] = Unfinished(source_version, handle)
            case ["part", str(name), int(number), *receipt] if name in self.unfinished:
                self.unfinished[name].parts[number] = receipt
            case ["ended", str(name)]:
                self.unfinished.pop(name, None)
            case ["copied", str(name), str(source_version), str(target_version)]:
                self.copied[name] = source_version, target_version

    def _records(self) -> Iterator[Sequence[object]]:
        yield from (("copied", name, *versions) for name, versions in self.copied.items())
        for name, each in self.unfinished.items():
            yield "begun", name, each.source_version, each.handle
            yield from (("part", name, number, *receipt) for number, receipt in each.parts.items())

    @contextlib.contextmanager
    def _kept_in(self, file: Path) -> Iterator[None]:
        with contextlib.suppress(FileNotFoundError), file.open("rb") as lines:
            for line in lines:
                # A crash can cut the last line short.
                with contextlib.suppress(ValueError):
                    self._apply(json.loads(line))
        # Writing it anew drops what is outdated, so it does not grow with every run.
        with (new := file.with_suffix(".new")).open("w", encoding="ascii") as stream:
            stream.writelines(json.dumps(record) + "\n" for record in self._records())
        new.replace(file)
        with file.open("a", encoding="ascii", buffering=1) as self._stream:
            yield


@contextlib.contextmanager
def open_journal(source: str, target: str) -> Iterator[Journal]:
    """Opens the journal of a copy, given its ends as absolute paths or S3 URIs. Only one process can have it open."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuyard", "cp")
    journal = Journal(digest(source, target))
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context((folder / f"{journal.name}.lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.enter_context(journal._kept_in(folder / f"{journal.name}.jsonl"))
        except BlockingIOError:
            raise OperationError("The same copy is running in another process. Wait until that has ended.") from None
        except OSError as error:
            raise OperationError(
                f"The copy's progress cannot be kept in {folder}: {error.strerror}. "
                "Set XDG_CACHE_HOME to a folder that you can write to."
            ) from None
        yield journal
