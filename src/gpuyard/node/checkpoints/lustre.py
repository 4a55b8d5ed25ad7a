"""A job name's checkpoint folder on Lustre: its kept states, and the steps back to one of them and forward again.

    /fsx/work/commits/NAME/lustre/N.json      each kept state
    /fsx/scratch/.gpuyard/NAME/files/VERSION  a hard link or a copy of each of their files, which FSx does not export
    /fsx/work/interrupted/NAME/…              what a fallback has taken out of the folder. It is never deleted

All nodes share these, so each change is made under a lock on the file system.
"""

from __future__ import annotations

import contextlib
import fcntl
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpuyard.node.checkpoints.files import (
    COPIED_BYTES,
    LocalFile,
    checksum_of,
    look_at,
    order_by_time,
    preserve,
    remove_empty_folders,
    scan,
    write_atomically,
)
from gpuyard.node.checkpoints.states import (
    KEPT_STATES,
    SAVE_BYTES,
    TRIAL_PROVEN_AFTER,
    Entry,
    Restored,
    State,
    Summary,
    Trial,
    digest,
    manifest_name,
    new_bytes,
    read_state,
)
from gpuyard.util import codec
from gpuyard.util.durations import DAY
from gpuyard.util.names import SCRATCH_FOLDER

STATES_FOLDER = "lustre"
MOST_FILES = 100_000
# Reading a file that FSx has only listed makes it fetch the object, so a state copies only so many small files.
_MOST_SMALL_COPIES = 200
# Until later saves have shown which names the script writes again, a folder of up to this size is copied, not linked.
# It is also the most that is copied while the nodes wait to start.
_QUICKLY_COPIED_BYTES = 32 * 2**30
# Kept files may use the file system only while it has room for this many more saves.
_ROOM_FOR_SAVES = 3


@dataclass(frozen=True)
class _Prepared:
    """The last attempt for which a node has prepared the folder, and what that node found."""

    job: str = ""
    attempt: int = 0
    restored: Restored = field(default_factory=Restored)


@dataclass(frozen=True)
class _OpenTrial:
    """A trial of an earlier state that has neither worked nor been undone yet."""

    trial: Trial
    attempt: str
    # The number of the newest state when it began, and that time.
    newest: int
    began_at: float


def _entry(name: str, file: LocalFile) -> Entry:
    # The inode is left out, because a file gets another when it is put back, or imported by a new file system.
    identity = file.link if file.link is not None else (file.size, file.mtime_ns)
    return Entry(digest(name, identity), file.size, file.mtime_ns, link=file.link)


class LustreFolder:
    """One job name's folder on the file system that is mounted at `root`."""

    def __init__(self, root: Path, name: str, now: Callable[[], float] = time.time) -> None:
        self.path, self.now = root / "checkpoints" / name, now
        self._manifests = root / "work/commits" / name / STATES_FOLDER
        self._trial_file = root / "work/commits" / name / "lustre-trial.json"
        self._interrupted = root / "work/interrupted" / name
        self._own = root / SCRATCH_FOLDER / ".gpuyard" / name
        self._files = self._own / "files"

    @contextlib.contextmanager
    def _locked(self, check_wanted: Callable[[], None] = lambda: None) -> Iterator[None]:
        self._files.mkdir(parents=True, exist_ok=True)
        with (self._own / "lock").open("a") as lock:
            while True:
                check_wanted()
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.2)
            yield

    def newest(self) -> State:
        file = max(self._manifests.glob("[0-9]*.json"), default=None)
        return read_state(file.read_text(), str(file)) if file else State()

    def _kept(self, newest: State) -> dict[int, State]:
        files = (self._manifests / manifest_name(each.number) for each in newest.history)
        states = (read_state(file.read_text(), str(file)) for file in files if file.exists())
        return {state.number: state for state in states}

    def prepare(
        self,
        job: str,
        attempt: int,
        trial: Trial | None,
        check_wanted: Callable[[], None],
        give_to_user: Callable[[], None],
        *,
        may_fall_back: bool,
    ) -> Restored:
        """Readies the folder for an attempt, unless another node has: records it, and steps back for a trial."""
        if restored := self._prepared_for(job, attempt):
            return restored
        with self._locked(check_wanted):
            if restored := self._prepared_for(job, attempt):
                return restored
            self.path.mkdir(parents=True, exist_ok=True)
            self._drop_files_of_other_names()
            self._end_trial()
            newest = self._record(self._scan(), None, self.now(), attempt="") or self.newest()
            present = self._present_versions()
            kept = self._kept(newest) if may_fall_back else {}
            complete = {number for number, state in kept.items() if self._can_rebuild(state, present)}
            state = newest
            if trial := trial and trial.among(newest, complete):
                state, name = kept[trial.number], f"{job}-{attempt}"
                write_atomically(self._trial_file, codec.encode(_OpenTrial(trial, name, newest.number, self.now())))
                self._arrange(state, newest.logs, aside=self._interrupted / f"before-{name}")
            elif may_fall_back:
                remove_empty_folders(self.path)
            # Giving files to the job's user changes the times by which some scripts choose their checkpoint.
            give_to_user()
            order_by_time(self.path, with_files=False)
            earlier = (each for each in newest.earlier_checkpoints(state.number) if each.number in complete)
            restored = Restored(state.summary, state is not newest, next(earlier, None))
            write_atomically(self._own / "prepared.json", codec.encode(_Prepared(job, attempt, restored)))
            return restored

    def _prepared_for(self, job: str, attempt: int) -> Restored | None:
        """A node that is late must leave the folder alone, since the others may be running in it."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            prepared = codec.decode(_Prepared, (self._own / "prepared.json").read_text())
            if prepared.job == job and prepared.attempt >= attempt:
                return prepared.restored
        return None

    def _scan(self) -> dict[str, LocalFile]:
        logs = set(self.newest().logs)
        return {name: file for name, file in scan(self.path).items() if name not in logs}

    def _present_versions(self) -> set[str]:
        return {_entry(name, file).version for name, file in scan(self.path).items()}

    def record(self, files: Mapping[str, LocalFile], logs: Collection[str], at: float, attempt: str) -> list[Summary]:
        """Records the folder as a scan has found it. Returns the attempt's own states among those that are kept."""
        with self._locked():
            self._record(files, logs, at, attempt=attempt)
            newest = self.newest()
        return [each for each in (*newest.history, newest.summary) if each.attempt == attempt]

    def _record(
        self,
        files: Mapping[str, LocalFile],
        logs: Collection[str] | None,
        at: float,
        *,
        attempt: str,
        finished: bool = False,
    ) -> State | None:
        """Returns the folder's state, or None if it is not recorded. Without `logs`, they are the same as before."""
        if len(files) > MOST_FILES:
            return None
        base = newest = self.newest()
        on_trial = self._open_trial()
        earlier = self._kept(newest)[on_trial.trial.number] if on_trial else newest
        entries = self._entries(files, [newest, earlier], was_written=bool(attempt))
        if on_trial:
            # A file of the newest state can be here only because the step back was cut short.
            written = new_bytes(entries, newest, earlier)
            last_write = max((file.mtime_ns / 10**9 for file in files.values()), default=0)
            has_lasted = written > 0 and last_write - on_trial.began_at >= TRIAL_PROVEN_AFTER
            if not (finished or has_lasted or written >= newest.save_bytes):
                return None
            history = [each for each in newest.history if each.number < earlier.number]
            base = replace(earlier, history=history, fell_back=on_trial.trial.name)
        state = base.followed_by(entries, newest.logs if logs is None else list(logs), at=at, attempt=attempt)
        if on_trial:
            state = replace(state, summary=replace(state.summary, number=newest.number + 1))
        if state != newest:
            if not self._preserve(state, files, base):
                return None
            write_atomically(self._manifests / manifest_name(state.number), codec.encode(state))
            self._close_trial()
            self._drop_outdated(state)
        return state

    def _entries(self, files: Mapping[str, LocalFile], states: list[State], *, was_written: bool) -> dict[str, Entry]:
        """Describes the files. Only those that a job has just written are read, because others may be only in S3."""
        known = {entry.version: entry for state in states for entry in state.files.values()}
        entries = {name: _entry(name, file) for name, file in files.items()}
        new = {name: entry for name, entry in entries.items() if entry.version not in known}
        if was_written and sum(entry.size for entry in new.values()) < SAVE_BYTES:
            entries |= {name: replace(entry, checksum=checksum_of(self.path / name)) for name, entry in new.items()}
        return {name: known.get(entry.version, entry) for name, entry in entries.items()}

    def _preserve(self, state: State, files: Mapping[str, LocalFile], earlier: State) -> bool:
        """Keeps a state's new files. A hard link cannot keep one that is rewritten in place, so those are copied."""
        new = [name for name, entry in state.files.items() if entry.link is None and not self._is_kept(entry)]
        new.sort(key=lambda name: files[name].size)
        copied = {name for name in new[:_MOST_SMALL_COPIES] if files[name].size <= COPIED_BYTES}
        size = sum(files[name].size for name in new)
        # A state without an attempt is recorded while all nodes wait to start.
        has_time = bool(state.summary.attempt) or size <= _QUICKLY_COPIED_BYTES
        if has_time and shutil.disk_usage(self._files).free > (_ROOM_FOR_SAVES + 1) * size:
            # A first save that pauses takes several states.
            is_early = bool(state.summary.attempt) and state.number <= KEPT_STATES
            is_small_and_early = is_early and state.summary.size <= _QUICKLY_COPIED_BYTES
            copied |= {name for name in new if name in earlier.files or is_small_and_early}
        return all(
            preserve(self.path / name, files[name], self._files / state.files[name].version, copy=name in copied)
            for name in new
        )

    def _is_kept(self, entry: Entry) -> bool:
        file = look_at(self._files / entry.version)
        return file is not None and (file.size, file.mtime_ns) == (entry.size, entry.mtime_ns)

    def _can_rebuild(self, state: State, present: Collection[str]) -> bool:
        return all(e.link is not None or e.version in present or self._is_kept(e) for e in state.files.values())

    def _drop_outdated(self, newest: State) -> None:
        kept = self._kept(newest)
        names = {manifest_name(number) for number in (*kept, newest.number)}
        for file in self._manifests.iterdir():
            if file.name not in names:
                file.unlink()
        largest_save = max(each.written for each in (*newest.history, newest.summary))
        has_room = shutil.disk_usage(self._files).free > _ROOM_FOR_SAVES * largest_save
        states = [newest, *(kept.values() if has_room else ())]
        versions = {version for state in states for version in state.versions.values()}
        for file in self._files.iterdir():
            if file.name not in versions:
                file.unlink()

    def _drop_files_of_other_names(self) -> None:
        """Frees the space that the states of long-ended jobs hold. A running job renews its folder's time."""
        for folder in self._own.parent.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if folder != self._own and time.time() - folder.stat().st_mtime > DAY:
                    shutil.rmtree(folder / "files")

    def mark_in_use(self) -> None:
        self._own.touch()

    def _open_trial(self) -> _OpenTrial | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            on_trial = codec.decode(_OpenTrial, self._trial_file.read_text())
            return on_trial if on_trial.newest == self.newest().number else None
        return None

    def conclude(self, attempt: str, *, has_succeeded: bool) -> None:
        """Undoes the attempt's trial unless it has saved, and frees the kept files of a job that has succeeded."""
        with self._locked():
            if (on_trial := self._open_trial()) and on_trial.attempt == attempt:
                self._end_trial(finished=has_succeeded)
            prepared = codec.decode(_Prepared, (self._own / "prepared.json").read_text())
            if has_succeeded and f"{prepared.job}-{prepared.attempt}" == attempt:
                shutil.rmtree(self._files)

    def _end_trial(self, *, finished: bool = False) -> None:
        on_trial = self._open_trial()
        if on_trial and not self._record(self._scan(), None, self.now(), attempt=on_trial.attempt, finished=finished):
            newest, taken_out = self.newest(), self._interrupted / f"before-{on_trial.attempt}"
            self._arrange(newest, newest.logs, aside=self._interrupted / on_trial.attempt, taken_out=taken_out)
        self._close_trial()

    def _close_trial(self) -> None:
        """Empties the file, since a deletion may not be exported, and a later file system would import it again."""
        if (file := look_at(self._trial_file)) and file.size:
            write_atomically(self._trial_file, "")

    def _arrange(self, state: State, logs: Collection[str], *, aside: Path, taken_out: Path | None = None) -> None:
        """Makes the folder a state. Whatever else is in it goes to `aside`, unless a trial has put it there."""
        present = {name: _entry(name, file) for name, file in scan(self.path).items()}
        versions, stays = state.versions, {*logs} - state.files.keys()
        for name, entry in present.items():
            if name not in stays and versions.get(name) != entry.version:
                if taken_out and self._is_kept(entry):
                    (self.path / name).unlink()
                else:
                    _move(self.path / name, aside / name)
        remove_empty_folders(self.path)
        for name, entry in state.files.items():
            if name in present and present[name].version == entry.version:
                continue
            (target := self.path / name).parent.mkdir(parents=True, exist_ok=True)
            if taken_out and look_at(taken_out / name):
                _move(taken_out / name, target)
            elif entry.link is not None:
                target.symlink_to(entry.link)
            elif kept := look_at(self._files / entry.version):
                # A name that has had another version may be rewritten in place, which would spoil a linked kept file.
                is_reused = name in present and shutil.disk_usage(self._files).free > _ROOM_FOR_SAVES * entry.size
                # The file arrives under its name complete or not at all.
                copy = entry.size <= COPIED_BYTES or is_reused
                preserve(self._files / entry.version, kept, self._own / "staged", copy=copy)
                _move(self._own / "staged", target)
        if taken_out:
            remove_empty_folders(self._interrupted)

    def start_fresh(self, job: str, target: Path, in_s3: Mapping[str, int], check_wanted: Callable[[], None]) -> None:
        """Empties the folder for a job's first attempt. `in_s3` has the sizes of the files that were moved in S3."""
        with self._locked(check_wanted):
            if self._prepared_for(job, 1):
                return
            self._end_trial()
            for name, file in scan(self.path).items():
                with contextlib.suppress(FileNotFoundError):
                    if in_s3.get(name) == file.size:
                        (self.path / name).unlink()
                    else:
                        _move(self.path / name, target / name)
            remove_empty_folders(self.path)
            for folder in (self._manifests, self._files):
                shutil.rmtree(folder, ignore_errors=True)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target)
