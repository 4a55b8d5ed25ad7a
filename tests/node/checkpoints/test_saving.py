"""Checkpoints on their way to the sandbox's S3 and back, with the threads that save them on a node."""

import errno
import os
import time
from types import SimpleNamespace

import pytest
from botocore.exceptions import ClientError

from gpuyard.node.checkpoints import bucket, local, savers, watcher
from gpuyard.node.checkpoints.coordinator import Coordinator
from gpuyard.node.sensors import Sensors
from gpuyard.node.system import NodeError
from tests.support.commands import eventually

MIB = 2**20


def test_files_of_any_name_and_size_are_replaced_kept_and_deleted(disks, monkeypatch):
    here, there = disks
    monkeypatch.setattr(bucket, "_COPY_PART_BYTES", 5 * MIB)
    first = dict.fromkeys((os.fsdecode(b"caf\xe9"), "模型 a+b%20", "a\x01b"), b"1")
    first["large"] = os.urandom(11 * MIB)
    here.start()
    for name, content in first.items():
        here.write(name, content)
    here.finish()
    assert (here.saver.checkpointed, here.saver.is_complete, there.restore()) == (True, True, first)

    there.start()
    for name in first:
        (there.folder / name).unlink()
    there.write("large", second := os.urandom(11 * MIB))
    there.finish()
    assert (here.keys(), here.restore()) == (["large"], {"large": second})
    (earlier,) = (store := here.store).kept(view := store.read()).values()
    sources = store.sources(view, [earlier])
    stored = {name: sources[entry.version].key for name, entry in earlier.files.items()}
    assert {n: here.aws.s3.get_object(Bucket=here.bucket, Key=key)["Body"].read() for n, key in stored.items()} == first


def test_checkpoints_and_deletion_markers_of_the_first_release_restore_as_before(disks):
    here, there = disks
    here.put("checkpoints/bytes/step-2/a.pt", b"kept")
    here.put(f"work/deleted/bytes/step-1/a.pt.{here.put('checkpoints/bytes/step-1/a.pt', b'deleted')}")
    # A marker hides only the version that it names.
    here.put(f"work/deleted/bytes/last.pt.{here.put('checkpoints/bytes/last.pt', b'deleted')}")
    here.put("checkpoints/bytes/last.pt", b"written again")
    for key in ("work/interrupted/bytes/job-1/torn.pt", "checkpoints/bytes/../outside", "checkpoints/bytes/folder/"):
        here.put(key)
    released = {"step-2/a.pt": b"kept", "last.pt": b"written again"}
    assert here.restore() == released
    assert not (here.folder.parent / "outside").exists()

    here.start(), here.write("step-3/a.pt"), here.finish()
    assert there.restore() == released | {"step-3/a.pt": b"whole"}


def test_an_upload_that_fails_is_reported_holds_the_pool_and_is_tried_again(disks):
    here, _ = disks
    saver = here.start()
    here.aws.s3.delete_bucket(Bucket=here.bucket)
    here.write("a.pt")
    saver.finish("finished")
    assert "NoSuchBucket" in eventually(lambda: saver.problem)
    assert eventually(Sensors(here.system).pending_saves)
    assert not saver.saved.is_set()
    here.aws.s3.create_bucket(Bucket=here.bucket)
    assert saver.saved.wait(60)
    assert here.keys() == ["a.pt"]


def test_a_folder_that_cannot_be_read_at_the_end_is_reported_and_tried_again(disks, monkeypatch):
    here, _ = disks

    def unreadable(folder):
        raise OSError("Input/output error")

    saver = here.start()
    with monkeypatch.context() as patch:
        patch.setattr(watcher, "scan", unreadable)
        here.write("a.pt")
        saver.finish("finished")
        assert "Input/output error" in eventually(lambda: saver.problem)
    assert saver.saved.wait(60)
    assert here.keys() == ["a.pt"]


def test_a_child_that_is_still_writing_when_the_ranks_have_ended_is_waited_for(disks):
    here, there = disks
    saver = here.start(pace=1)
    with (here.folder / "final.tmp").open("wb", buffering=0) as file:
        saver.finish("finished")
        assert not saver.saved.wait(1.5)
        file.write(b"whole")
        (here.folder / "final.tmp").replace(here.folder / "final.pt")
    assert saver.saved.wait(60)
    assert there.restore() == {"final.pt": b"whole"}


def test_the_first_node_takes_part_in_each_commit_without_polling(disks, monkeypatch):
    here, _ = disks
    monkeypatch.setattr(savers, "_OWN_NODE_POLL_SECONDS", 3600)
    saver = here.start()
    for name in ("step-1", "step-2"):
        here.write(name)
        written_at = time.time()
        assert eventually(lambda written_at=written_at: saver.saved_through > written_at and saver.checkpointed)
        assert eventually(lambda name=name: name in here.store.read().manifest.files)
    here.finish()


def test_skipped_saves_are_warned_of(disks, monkeypatch):
    here, _ = disks
    saver, transfers = here.start(), here.store.bucket.transfers

    def slow_upload(*arguments, upload=transfers.upload):
        monkeypatch.setattr(transfers, "upload", upload)
        for step in (2, 3):
            here.write(f"step-{step}")
            eventually(lambda step=step: saver._participant.snapshots.saves == step)
        return upload(*arguments)

    monkeypatch.setattr(transfers, "upload", slow_upload)
    here.write("step-1")
    (warning,) = eventually(lambda: here.warnings)
    assert "some are skipped. Save less often, or use Lustre" in warning


def test_a_job_of_several_nodes_is_told_once_what_resuming_would_take(disks, monkeypatch):
    here, _ = disks
    monkeypatch.setattr(Coordinator, "folder_bytes", 500 * 2**30)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(total=400 * 2**30, free=2**30))
    here.start(nodes=8)
    time.sleep(1.5)
    cost, room = eventually(lambda: here.warnings)
    assert "is 500 GiB, or 4,000 GiB of downloads on 8 new nodes. Lustre avoids that" in cost
    assert "more than this node's disk holds" in room


def test_an_alert_is_raised_while_commits_do_not_come(disks, monkeypatch):
    here, _ = disks
    monkeypatch.setattr(savers, "_NO_COMMIT_ALERT_AFTER", 1)
    saver = here.start()

    def keep_writing():
        here.write("restless.bin", os.urandom(MIB))
        return saver.problem

    assert "no checkpoint has reached S3" in (problem := eventually(keep_writing, pause=0.1))
    assert "the last to change was restless.bin" in problem
    eventually(lambda: not saver.problem and here.keys())


def test_the_next_job_frees_the_disk_only_once_every_file_is_in_s3(disks):
    here, _ = disks
    here.start()
    here.close()
    here.aws.s3.delete_bucket(Bucket=here.bucket)
    here.write("only-copy.pt")
    with pytest.raises((NodeError, ClientError), match="NoSuchBucket"):
        here.of_job("next").remove_other_names()
    assert (here.folder / "only-copy.pt").exists()
    here.aws.s3.create_bucket(Bucket=here.bucket)
    here.of_job("next").remove_other_names()
    assert (here.folder.exists(), here.keys("work/interrupted/bytes/")) == (False, ["here-1/only-copy.pt"])


def test_a_script_that_has_filled_the_disk_still_gets_its_last_commit(disks, monkeypatch):
    here, there = disks
    here.start()
    reserve = next(here.system.root.rglob("reserve"))

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    def unless_reserved(*arguments, write=local.write_atomically):
        return full() if reserve.exists() else write(*arguments)

    for name, replacement in {"shutil.copy2": full, "shutil.copyfile": full}.items():
        monkeypatch.setattr(name, replacement)
    monkeypatch.setattr(local, "write_atomically", unless_reserved)
    here.write("config.json"), here.finish()
    assert there.restore() == {"config.json": b"whole"}


def test_fresh_leaves_no_marker_that_would_become_an_empty_folder_and_copies_no_annotations(disks):
    here, _ = disks
    for name in ("checkpoint-500/", "checkpoint-500/model", "checkpoint-500/model.sagemaker-uploaded"):
        here.put(f"checkpoints/bytes/{name}")
    copies = []
    here.aws.s3.meta.events.register("before-send.s3.CopyObject", lambda request, **_: copies.append(request))
    assert here.store.move_aside("p/work/earlier/") == 1
    assert "Contents" not in here.aws.s3.list_objects_v2(Bucket=here.bucket, Prefix="p/checkpoints/")
    assert [each.headers["x-amz-object-annotation-directive"] for each in copies] == [b"EXCLUDE"]


def test_more_than_fits_on_the_disk_is_refused_with_the_fix(disks, monkeypatch):
    here, _ = disks
    here.put("checkpoints/bytes/a.pt", b"whole")
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=4))
    with pytest.raises(NodeError, match="give the cluster Lustre"):
        here.restore()
    assert list(here.folder.iterdir()) == []


def test_a_restored_file_has_the_time_at_which_it_was_written(disks):
    here, there = disks
    here.start(), here.write("a.pt")
    os.utime(here.folder / "a.pt", (written_at := int(time.time()) - 1000,) * 2)
    here.finish(), there.restore()
    assert (there.folder / "a.pt").stat().st_mtime == written_at
