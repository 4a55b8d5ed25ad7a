"""Copying checkpoints beside the commits of the nodes' real code, and beside live jobs and Lustre."""

import os
import time
from dataclasses import replace
from pathlib import Path

import pytest

from gpuyard.node.checkpoints.bucket import VERSION_KEY
from gpuyard.node.checkpoints.states import Entry
from gpuyard.node.checkpoints.store import Store
from gpuyard.operations.files import writers
from gpuyard.profile.model import Checkpoints
from gpuyard.state.job_records import Progress
from gpuyard.state.records import CLUSTER, LustreState
from gpuyard.util.errors import OperationError
from tests.support.disk import Disk
from tests.support.files import read_files, write_files
from tests.support.jobs import job_record

HERE = Path()
FIRST = {"model": b"weights 1", "step-1/shard": b"shard 1"}
SECOND = {"model": b"weights 2", "step-2/shard": b"shard 2"}


@pytest.fixture
def disk(shell, tmp_path):
    yield (disk := Disk(shell.handle.aws, shell.bucket, tmp_path / "node"))
    disk.close()


def commit(shell, store, files, *, finish=True):
    """Commits these files as a node does, or is cut off just before the manifest."""
    view = store.take_over()
    entries = {name: Entry(f"{name.replace('/', '-')}-{data.hex()}", len(data), 10**18) for name, data in files.items()}
    begun = store.begin(view, view.state.followed_by(entries, [], at=time.time(), attempt="a"), attempt="a")
    etags = {
        name: shell.s3.put_object(
            Bucket=shell.bucket, Key=store.plain + name, Body=files[name], Metadata={VERSION_KEY: entries[name].version}
        )["ETag"]
        for name in begun.missing
    }
    if finish:
        store.finish(begun, etags)


def start_job(shell):
    """The job has run, and is waiting because its pool is parked."""
    shell.handle.table.put(job := replace(job_record(), submitted_at=time.time()))
    shell.handle.table.put(Progress(job.id, phase="running", beat=time.time(), attempt=1))


def test_a_nodes_commit_comes_out_with_its_times_links_and_logs(shell, disk):
    disk.start()
    disk.write("step-1/shard", b"1")
    disk.write("train.log", b"loss")
    disk.write("not-utf8-\udcff", b"2")
    (disk.folder / "last").symlink_to("step-1")
    (disk.folder / "outside").symlink_to("/etc")
    disk.finish()
    assert "would lead out of the target: outside." in shell.cp("c:checkpoints/bytes", ".")
    assert read_files(HERE / "bytes") | {"outside": "/etc"} == read_files(disk.folder)
    assert Path("bytes/step-1/shard").stat().st_mtime_ns == (disk.folder / "step-1/shard").stat().st_mtime_ns
    assert "4 files were up to date" in shell.cp("c:checkpoints/bytes", ".")
    listed = shell.ls("c:checkpoints/bytes")
    assert (listed["last"]["link"], listed["step-1/"]["bytes"]) == ("step-1", 1)


@pytest.mark.parametrize("source", ["checkpoints/bytes", "checkpoints/"])
def test_a_commit_that_was_cut_off_is_left_out_and_left_alone(shell, disk, source):
    commit(shell, disk.store, FIRST)
    commit(shell, disk.store, SECOND, finish=False)
    before = shell.objects()
    assert "without the 2 files of that save" in shell.cp(f"c:{source}", ".")
    assert read_files(HERE / "bytes") == FIRST
    assert shell.ls("c:checkpoints/bytes", "-r").keys() == FIRST.keys()
    shell.cp("c:checkpoints/bytes/model", "one")
    assert (Path("one").read_bytes(), shell.objects()) == (FIRST["model"], before)


def test_a_download_keeps_to_its_commit_while_the_job_makes_the_next(shell, disk, requests):
    commit(shell, disk.store, FIRST)
    start_job(shell)
    requests.before = lambda request: requests or commit(shell, disk.store, SECOND)
    assert "the job bytes is still waiting" in shell.cp("c:checkpoints/bytes", "out")
    assert read_files(HERE / "out") == FIRST


def test_a_commit_that_completes_while_the_folder_is_read_is_not_taken_in_part(shell, disk, monkeypatch):
    commit(shell, disk.store, FIRST)
    newest_manifest = Store._newest_manifest

    def commit_first(store):
        monkeypatch.setattr(Store, "_newest_manifest", newest_manifest)
        commit(shell, disk.store, SECOND)
        return newest_manifest(store)

    monkeypatch.setattr(Store, "_newest_manifest", commit_first)
    shell.cp("c:checkpoints/bytes", "out")
    assert read_files(HERE / "out") == SECOND


def test_a_lost_file_and_a_damaged_manifest_are_reported(shell, disk):
    commit(shell, disk.store, FIRST)
    commit(shell, disk.store, SECOND, finish=False)
    disk.store.bucket.delete(
        [f"p/work/commits/bytes/objects/{name}" for name in disk.keys("work/commits/bytes/objects/")]
    )
    assert "model: the last commit has it" in shell.cp("c:checkpoints/bytes", "out", expect=1)
    shell.put({"work/commits/bytes/manifests/0000000009.json": b"{"})
    assert "may be a mix of two saves" in shell.cp("c:checkpoints/bytes", "out")
    assert read_files(HERE / "out") == FIRST | SECOND


def test_files_that_equal_an_uncommitted_upload_reach_the_next_job(shell, disk):
    commit(shell, disk.store, FIRST)
    commit(shell, disk.store, SECOND, finish=False)
    write_files(HERE / "mine", {"model": SECOND["model"]})
    shell.cp("mine", "c:checkpoints/bytes")
    disk.store.settle()
    assert disk.restore() == FIRST | {"model": SECOND["model"]}


def test_a_file_that_a_cut_off_commit_was_about_to_delete_can_be_brought_back(shell, disk, monkeypatch):
    commit(shell, disk.store, FIRST)
    with monkeypatch.context() as patch:
        patch.setattr(Store, "_clean_up", lambda *_: None)
        commit(shell, disk.store, SECOND)
    write_files(HERE, FIRST)
    shell.cp("step-1", "c:checkpoints/bytes/")
    assert disk.restore() == FIRST | SECOND


def test_a_file_that_the_script_has_deleted_from_your_own_bucket_can_be_brought_back(shell, disk):
    shell.configure(checkpoints=Checkpoints(prefix="p", bucket=shell.bucket))
    store = Store(disk.store.bucket, "p", "bytes", deletions=False)
    commit(shell, store, FIRST)
    commit(shell, store, SECOND)
    assert "step-1/" not in shell.ls("c:checkpoints/bytes")
    write_files(HERE, FIRST)
    shell.cp("step-1", "c:checkpoints/bytes/")
    assert disk.restore() == FIRST | SECOND


def test_the_checkpoint_that_is_newest_here_is_newest_for_the_job(shell, disk):
    files = {"a-newest/w": b"3" * 99, "b/w": b"2" * 99, "c/w": b"1" * 99, "settings": b"0"}
    write_files(HERE / "mine", files)
    for name, second in zip(files, (3, 2, 1, 4), strict=True):
        os.utime(f"mine/{name}", (second, second))
    shell.cp("mine", "c:checkpoints/bytes")
    assert disk.restore() == files
    times = {name: (disk.folder / name).stat().st_mtime for name in files}
    assert times.pop("a-newest/w") > max(times.values())


def test_it_asks_before_it_changes_a_live_jobs_checkpoints(shell, disk):
    commit(shell, disk.store, FIRST)
    commit(shell, disk.store, SECOND, finish=False)
    start_job(shell)
    write_files(HERE, {"bytes/model": b"mine", "new": b""})
    shell.put({"work/model": b"other"})
    before = shell.objects()
    for places in [("bytes", "c:checkpoints"), ("./", "c:checkpoints/"), ("c:work/model", "c:checkpoints/bytes/")]:
        assert "the job bytes is waiting, and this copy overwrites" in shell.cp(*places, stdin="n\n", expect=1)
    assert "Give --yes" in shell.cp("new", "c:checkpoints/bytes/", expect=2)
    assert shell.objects() == before
    assert "?" not in shell.cp("bytes", "c:checkpoints/another") + shell.cp("bytes", "c:work/")
    shell.cp("bytes", "c:checkpoints/", stdin="y\n")
    assert shell.objects()["checkpoints/bytes/model"] == b"mine"
    assert "?" not in shell.cp("bytes", "c:checkpoints/")


def test_it_warns_of_a_job_that_has_started_during_the_copy(shell, requests):
    write_files(HERE, FIRST)
    requests.before = lambda request: start_job(shell)
    assert "started during the copy" in shell.cp("model", "c:checkpoints/bytes")


def test_with_lustre_it_warns_of_a_live_job_and_waits_for_the_export_of_one_that_has_ended(shell, monkeypatch):
    def not_exported(cluster, earlier):
        raise OperationError(f"{earlier.status.name} is not exported.")

    monkeypatch.setattr(writers, "await_export", not_exported)
    shell.add_lustre()
    shell.put({"checkpoints/bytes/step-1/w": b"1", "checkpoints/other/w": b"", "work/outputs/a": b"", "work/a": b""})
    start_job(shell)
    assert "that S3 has in full is step-1." in shell.cp("c:checkpoints/bytes", "out")
    table = shell.handle.table
    table.put(table.job_snapshot(job_record()).ended("succeeded", "", time.time()).job)
    for source in ("c:checkpoints/bytes", "c:work/a"):
        assert "bytes is not exported. Or give --now" in shell.cp(source, ".", expect=1)
        shell.cp(source, ".", "--now")
    shell.cp("c:checkpoints/other", ".")
    shell.cp("c:work/outputs", ".")


@pytest.mark.parametrize(
    ("ages", "warning"), [([None, 60, 30, 0], None), ([None], "does not report"), ([10**6], "still importing")]
)
def test_with_lustre_and_nodes_up_it_waits_for_the_import(shell, monkeypatch, request, ages, warning):
    handle, remaining = shell.handle, list(ages)
    shell.add_lustre()
    write_files(HERE, {"a": b""})
    assert "Waiting" not in shell.cp("a", "c:work/while-parked")
    (group,) = handle.clients.groups.find_all()
    monkeypatch.setattr(type(handle.clients.groups), "find_all", lambda self: [replace(group, desired=1)])
    handle.table.put(LustreState(CLUSTER, "fs-1", "sg-1", 0))
    request.addfinalizer(lambda: handle.table.delete(LustreState, CLUSTER))
    monkeypatch.setattr(writers, "_IMPORT_TIMEOUT", 10**6 if warning is None else 0)
    monkeypatch.setattr(writers, "_METRIC_TIMEOUT", 10**6 if warning is None else 0)
    monkeypatch.setattr(
        type(handle.clients.file_systems), "import_queue_age", lambda *_: remaining.pop(0) if remaining else None
    )
    assert "Waiting" not in shell.cp("a", "c:work/at-once", "--now")
    said = shell.cp("a", "c:work/a")
    assert ("Waiting: Lustre is importing" in said, remaining) == (True, [])
    assert warning in said if warning else "warning" not in said
