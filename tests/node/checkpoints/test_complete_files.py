"""Which of a job's files count as complete when it is stopped or crashes, without Lustre."""

import contextlib
import os
import sys
import time

import pytest

from gpuyard.node.checkpoints.complete_files import CompleteFiles
from gpuyard.node.checkpoints.renames import RenameWatcher
from gpuyard.node.job.processes import RankExit
from tests.support.commands import eventually


def crash(disk):
    disk.saver.finish(orderly=False)
    assert disk.saver.saved.wait(60)


def test_what_a_dying_rank_was_writing_is_kept_but_never_restored(disks):
    here, there = disks
    here.upload("last.pt", b"the earlier one")
    here.watch()
    here.is_sound = False
    renamed = here.write("renamed.tmp")
    time.sleep(0.05)
    renamed.replace(renamed.with_suffix(".pt"))
    time.sleep(0.05)
    here.write("last.pt", b"torn"), here.write("shard.tmp"), here.write("train.log")
    crash(here)
    assert here.keys == ["!last.pt", "last.pt", "renamed.pt", "train.log"]
    assert (
        here.restore()
        == there.restore()
        == {"last.pt": b"the earlier one", "renamed.pt": b"whole", "train.log": b"whole"}
    )


def test_a_rewrite_that_an_exception_has_cut_short_does_not_replace_the_good_copy(disks):
    here, there = disks
    here.upload("last.pt", b"the good one")
    here.watch()
    here.write("last.pt", b"the"), here.write("train.log")
    eventually(lambda: "train.log" in here.keys)
    crash(here)
    assert there.restore()["last.pt"] == b"the good one"


@pytest.mark.parametrize("all_zero", [True, False])
def test_a_file_that_was_open_at_the_signal_is_complete_only_if_the_script_then_says_that_all_is_well(disks, all_zero):
    here, there = disks
    saver = here.watch()
    with (here.folder / "open.pt").open("wb"):
        saver.before_signal()
    here.write("saved-by-the-handler.pt")
    saver.finish(orderly=True, all_zero=all_zero)
    assert saver.saved.wait(60)
    assert sorted(there.restore()) == (
        ["open.pt", "saved-by-the-handler.pt"] if all_zero else ["saved-by-the-handler.pt"]
    )


def test_after_a_crash_a_marker_and_its_shards_arrive_together_or_not_at_all(disks):
    here, there = disks
    here.watch()
    here.is_sound = False
    here.write("dcp/shard.distcp")
    marker = here.write("dcp/.metadata.tmp")
    time.sleep(0.05)
    marker.replace(marker.with_suffix(""))
    here.write("megatron/shard.pt"), here.write("latest_checkpointed_iteration.txt")
    crash(here)
    assert sorted(there.restore()) == ["dcp/.metadata", "dcp/shard.distcp"]


@pytest.mark.skipif(sys.platform != "linux", reason="it takes inotify, as on a node")
def test_after_a_crash_a_file_that_was_renamed_at_once_is_complete_unless_it_was_written_to_again(disks):
    here, there = disks
    folders = [f"step-{step}" for step in range(20)]
    for folder in (*folders, "again"):
        (here.folder / folder).mkdir()
    here.is_sound = False
    here.watch()
    for folder in (*folders, "again"):
        here.write(f"{folder}/a.tmp").rename(here.folder / folder / "a.pt")
    here.write("again/a.pt", b"torn")
    crash(here)
    assert set(there.restore()) == {f"{folder}/a.pt" for folder in folders}


@pytest.mark.skipif(sys.platform != "linux", reason="it takes inotify, as on a node")
def test_renames_are_heard_in_new_folders_and_in_renamed_ones(tmp_path):
    renames = RenameWatcher(tmp_path)

    def save(name):
        (tmp_path / f"{name}.tmp").touch()
        (tmp_path / f"{name}.tmp").replace(tmp_path / name)
        return renames.names()

    (tmp_path / "a/b").mkdir(parents=True)
    assert renames.names() == set()
    assert save("a/b/x") == {"a/b/x"}
    (tmp_path / "a").rename(tmp_path / "c")
    assert renames.names() == {"c/b/x"}
    assert save("c/b/y") == {"c/b/x", "c/b/y"}
    renames.close()


def test_a_signal_that_kills_a_rank_on_its_way_out_does_not_cost_what_it_has_saved(disks):
    here, there = disks
    saver = here.watch()
    here.write("a.pt")
    saver.before_signal()
    crash(here)
    assert list(there.restore()) == ["a.pt"]


def test_a_renaming_does_not_speak_for_the_torn_file_beside_it(disks):
    here, there = disks
    here.upload("last/shard-1.pt", b"the good one")
    here.is_sound = False
    here.watch()
    here.write("last/shard-1.pt", b"the")
    here.write("progress.tmp").replace(here.folder / "progress.json")
    crash(here)
    assert there.restore() == {"last/shard-1.pt": b"the good one", "progress.json": b"whole"}


def test_a_folder_that_was_renamed_into_place_just_before_a_crash_is_complete(disks):
    here, there = disks
    here.is_sound = False
    here.watch()
    here.write("status.json"), here.write("tmp-step-2/merges.txt"), here.write("tmp-step-2/model.pt")
    (here.folder / "tmp-step-2").rename(here.folder / "step-2")
    crash(here)
    assert sorted(there.restore()) == ["step-2/merges.txt", "step-2/model.pt"]


def test_a_marker_waits_for_the_rewritten_shard_and_speaks_for_it_after_a_crash(disks):
    here, there = disks
    here.upload("last/0.distcp", b"earlier"), here.upload("last/.metadata", b"earlier")
    here.write("last/0.distcp")
    here.watch()
    here.write("last/.metadata.tmp").replace(here.folder / "last/.metadata")
    here.write("train.log")
    eventually(lambda: "train.log" in here.keys)
    assert len({content for name, content in there.restore().items() if name.startswith("last/")}) == 1
    here.write("next/0.distcp", b"torn")
    crash(here)
    assert there.restore() == dict.fromkeys(("last/0.distcp", "last/.metadata", "train.log"), b"whole")


@pytest.mark.parametrize("pointer", ["latest", "latest_checkpointed_iteration.txt"])
def test_a_pointer_is_not_replaced_without_what_it_points_at(disks, pointer):
    here, there = disks
    here.upload("step-1/a.pt"), here.upload(pointer, b"step-1")
    here.is_sound = False
    here.watch()
    here.write("step-2/a.pt"), here.write("p.tmp", b"step-2").replace(here.folder / pointer)
    here.write("seen.tmp").replace(here.folder / "seen")
    eventually(lambda: "seen" in here.keys)
    crash(here)
    assert there.restore() == {"step-1/a.pt": b"whole", pointer: b"step-1", "seen": b"whole"}


@pytest.mark.parametrize("data", ["step-2/a.pt", "step-2.pt"])
def test_a_pointer_that_is_replaced_during_a_scan_waits_for_the_data_that_the_scan_missed(disks, monkeypatch, data):
    here, _ = disks
    here.upload("latest", b"step-1")
    files, real_scandir = CompleteFiles(here.mirror, here.warnings.append), os.scandir

    def list_and_then_save(folder):
        patch.undo()
        entries = list(real_scandir(folder))
        here.write(data), here.write("p.tmp", b"step-2").replace(here.folder / "latest")
        return contextlib.nullcontext(entries)

    with contextlib.closing(files), monkeypatch.context() as patch:
        patch.setattr(os, "scandir", list_and_then_save)
        batch = files.candidates()
        assert batch.complete == {}
        assert batch.through < (here.folder / "latest").stat().st_mtime
        eventually(lambda: files.candidates().complete.keys() == {data, "latest"})


def test_a_rank_that_saves_after_another_has_died_need_not_end_for_it_to_be_uploaded(disks):
    here, _ = disks
    here.is_sound = False
    saver = here.watch()
    here.write("torn.pt"), here.write("a.tmp").replace(here.folder / "a.pt")
    assert (eventually(lambda: here.keys), saver.saved_through) == (["a.pt"], 0)


def test_a_checkpoint_stays_if_the_one_that_replaces_it_is_set_aside(disks):
    here, there = disks
    here.upload("step-1.pt")
    saver = here.watch()
    with (here.folder / "step-2.pt").open("wb"):
        saver.before_signal()
    (here.folder / "step-1.pt").unlink()
    deleted_at = time.time()
    saver.finish(orderly=True, all_zero=False)
    assert saver.saved.wait(60)
    assert (saver.lost_a_checkpoint, saver.saved_through < deleted_at) == (True, True)
    assert list(there.restore()) == ["step-1.pt"]
    saver.close()
    restarted = here.watch()
    restarted.finish(orderly=True, all_zero=False)
    assert restarted.saved.wait(60)
    assert (restarted.lost_a_checkpoint, restarted.saved_through) == (True, 0)


def test_a_child_that_is_still_writing_under_a_temporary_name_is_waited_for(disks):
    here, there = disks
    saver = here.watch(pace=1)
    with (here.folder / "final.tmp").open("wb", buffering=0) as file:
        saver.finish(orderly=True, all_zero=True)
        assert not saver.saved.wait(2)
        file.write(b"whole")
        (here.folder / "final.tmp").replace(here.folder / "final.pt")
    assert saver.saved.wait(60)
    assert there.restore() == {"final.pt": b"whole"}


@pytest.mark.parametrize(
    ("status", "signalled", "orderly"), [(0, False, True), (143, True, True), (1, True, False), (143, False, False)]
)
def test_an_uncaught_exception_after_the_signal_is_a_crash(status, signalled, orderly):
    assert RankExit(0, status, signalled, 0, []).orderly == orderly
