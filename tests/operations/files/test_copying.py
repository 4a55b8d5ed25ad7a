"""Where files go, and what is left out."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from botocore.exceptions import ClientError, ConnectTimeoutError

from gpuyard.operations.files import copying, steps
from gpuyard.operations.files.cluster_files import ClusterFiles
from gpuyard.operations.files.download import Download
from gpuyard.operations.files.journal import open_journal
from gpuyard.profile.model import Dataset
from tests.support.files import names_in, read_files, write_files

HERE = Path()
DATA = {"data/a": b"1", "data/sub/b": b"22"}


@pytest.mark.parametrize(
    ("source", "target", "names"),
    [
        ("data", "x", ["x/a", "x/sub/b"]),
        ("data/", "x", ["x/a", "x/sub/b"]),
        ("data/", "x/", ["x/a", "x/sub/b"]),
        ("data", "x/", ["x/data/a", "x/data/sub/b"]),
        ("data", ".", ["data/a", "data/sub/b"]),
        ("data/a", "x", ["x"]),
        ("data/a", "x/", ["x/a"]),
        ("data/a", "old", ["old/a"]),
    ],
)
def test_slashes_mean_the_same_in_every_direction_and_a_second_run_copies_nothing(shell, source, target, names):
    write_files(HERE, {f"from/{name}": data for name, data in DATA.items()} | {"to/old/z": b""})
    shell.put(DATA, "work/from/")
    shell.put({"work/up/old/z": b"", "work/across/old/z": b""})
    if target == ".":
        target = "./"
    for start, end in (("from", "c:work/up"), ("c:work/from", "to"), ("c:work/from", "c:work/across")):
        assert f"Copied {len(names)} file" in shell.cp(f"{start}/{source}", f"{end}/{target}")
        again = shell.cp(f"{start}/{source}", f"{end}/{target}")
        assert ("up to date" in again, "Copied" in again) == (True, False)
    up, down, across = shell.objects("work/up/"), read_files(HERE / "to"), shell.objects("work/across/")
    assert up == down == across == dict(zip(names, DATA.values(), strict=False)) | {"old/z": b""}


def test_at_a_terminal_a_folders_download_asks_before_it_replaces_the_users_own_files(shell):
    write_files(HERE, mine := {"README.md": b"mine", "same": b"="})
    shell.put(theirs := {"README.md": b"model card", "same": b"=", "weights": b"1"}, "work/step-9/")
    said = shell.cp("c:work/step-9/", ".", at_terminal=True, stdin="n\n", expect=1)
    assert "this replaces 1 file of yours in ./: README.md." in said
    assert (read_files(HERE), names_in(HERE)) == (mine, sorted(mine))
    shell.cp("c:work/step-9/", ".", at_terminal=True, stdin="y\n")
    assert read_files(HERE) == theirs

    shell.put({"weights": b"2"}, "work/step-9/")
    assert "Replaced 1 file" in shell.cp("c:work/step-9/", ".", at_terminal=True), "its own copy needs no question"
    write_files(HERE, {"weights": b"edited"})
    assert "Give --yes" in shell.cp("c:work/step-9/", ".", at_terminal=True, expect=2)
    assert "Replaced 1 file" in shell.cp("c:work/step-9/", "."), "a script is not asked"


def test_any_name_goes_both_ways_and_stays_text_on_the_screen(shell):
    files = {name: name.encode() for name in ("[red]a b+%20", "模型/é", "bell\x07\x1b[2J", "-x", "back\\slash")}
    write_files(HERE / "in", files | {"empty": b""})
    shell.cp("in", "c:work/in")
    shell.cp("c:work/in", "out")
    assert read_files(HERE / "out") == files | {"empty": b""}
    assert shell.ls("c:work/in", "-r").keys() == {*files, "empty"}
    assert "bell\\x07\\x1b[2J\n" in shell.gpuyard("ls", "c:work/in")[0]


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("data", "elsewhere", "Both places are local"),
        ("nothing", "c:work/", "No such file"),
        ("empty", "c:work/", "no files in empty"),
        ("data/a/", "c:work/", "is not a folder"),
        ("data", "c:", "c:checkpoints/JOB-NAME/ or c:work/"),
        ("data/a", "c:checkpoints/", "no job would find it"),
        ("data", "c:checkpoints/not a name", "no job would find it"),
        ("data", "c:work/commits/x", "record of the checkpoints"),
        ("c:work/dta", "x", "Did you mean data?"),
        ("c:work/data/*", "x", "* is no wildcard"),
        ("c:work/data/a", "-", "output are not places"),
        ("c:work/data/a/", "x", "no files at c:work/data/a/"),
        ("c:work/data", "data/a", "is a folder, and data/a is not"),
        ("c:work/data/a", "pipe", "is a regular file, and pipe is not"),
        ("c:work/data/a", "data/a/x", "Not a directory"),
        ("c:work/data", "c:work/data/copy", "into itself"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(shell, source, target, words):
    write_files(HERE, DATA)
    shell.put(DATA, "work/")
    Path("empty").mkdir()
    os.mkfifo("pipe")
    assert words in shell.cp(source, target, expect=2)
    assert (read_files(HERE), shell.objects()) == (DATA, {f"work/{name}": data for name, data in DATA.items()})


@pytest.mark.parametrize("folder", ["work/x/", "checkpoints/x/"])
def test_keys_that_are_no_safe_paths_are_named_and_the_others_are_copied(shell, tmp_path, folder):
    bad = ["../escaped", "a/../../escaped", "/absolute", "a//b", "./c", "both", "slash/"]
    shell.put(dict.fromkeys(bad, b"bad") | {"both/inner": b"1", "fine": b"2", "": b"", "marked/": b""}, folder)
    said = shell.cp(f"c:{folder}", "out", expect=1)
    assert [name for name in bad if f"error: {name}: " not in said] == []
    assert said.count("would lead out of the target folder") == 3
    assert read_files(HERE) == {"out/both/inner": b"1", "out/fine": b"2"}
    assert names_in("out") == ["both", "fine"]
    assert f"write c:{folder}both/" in shell.cp(f"c:{folder}both", "the-file")
    assert Path("the-file").read_bytes() == b"bad"


def test_nothing_is_written_through_a_link_in_the_target(shell, tmp_path):
    outside = write_files(tmp_path / "outside", {"precious": b"mine"})
    Path("out/folder").mkdir(parents=True)
    Path("out/sub").symlink_to(outside)
    Path("out/file").symlink_to(outside / "precious")
    shell.put({"sub/precious": b"1", "file": b"2", "folder": b"3"}, "work/out/")
    said = shell.cp("c:work/out", "out", expect=1)
    assert ("sub is a symbolic link" in said, "error: folder: the target has a folder" in said) == (True, True)
    assert read_files(HERE / "out") == {"sub": str(outside), "file": b"2"}
    assert "name it as the target" in shell.cp("c:work/out/sub", "out/", expect=2)
    assert read_files(outside) == {"precious": b"mine"}
    shell.cp("c:work/out/sub", "out/sub")
    assert read_files(outside) == {"precious": b"1"}


def test_a_link_that_appears_during_the_copy_is_not_followed(shell, requests, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    shell.put({"sub/a": b"1"}, "work/x/")
    requests.before = lambda request: Path("out/sub").symlink_to(outside)
    assert "sub is a file or a link" in shell.cp("c:work/x", "out", expect=1)
    assert read_files(outside) == {}


def test_links_that_fsx_has_exported_become_links_unless_they_lead_outside(shell):
    links = {"last": "step/w", "step/up": "../last", "abs": "/etc", "out": "../x", "sly": "step/up/../.."}
    shell.put({"step/w": b"1"}, "work/x/")
    shell.put({name: to.encode() for name, to in links.items()}, "work/x/", Metadata={"file-permissions": "0120777"})
    assert "symbolic links were left out" in shell.cp("c:work/x", "out")
    assert read_files(HERE / "out") == {"step/w": b"1", "last": "step/w", "step/up": "../last"}
    assert "is a symbolic link to step/w" in shell.cp("c:work/x/last", "one", expect=1)


def test_a_link_that_fsx_has_exported_is_not_turned_into_a_file_by_a_copy_within_s3(shell):
    shell.put({"epoch-3.ckpt": b"weights"}, "checkpoints/a/", Metadata={"file-permissions": "0100644"})
    shell.put({"last.ckpt": b"epoch-3.ckpt"}, "checkpoints/a/", Metadata={"file-permissions": "0120777"})
    assert "within S3: last.ckpt." in shell.cp("c:checkpoints/a", "c:checkpoints/b")
    assert "is a symbolic link" in shell.cp("c:checkpoints/a/last.ckpt", "c:checkpoints/b/", expect=1)
    assert shell.objects("checkpoints/b/") == {"epoch-3.ckpt": b"weights"}


def test_names_that_the_disk_cannot_tell_apart_do_not_replace_each_other(shell, monkeypatch):
    monkeypatch.setattr(Download, "_ignores_case", lambda self: True)
    shell.put({"Log": b"1", "log": b"2"}, "work/x/")
    assert "log: this disk takes it for Log" in shell.cp("c:work/x", "out", expect=1)
    assert read_files(HERE / "out") == {"Log": b"1"}


def test_an_upload_follows_links_and_names_what_it_cannot_take(shell, tmp_path):
    elsewhere = write_files(tmp_path / "elsewhere", {"blob": b"3"})
    long = "/".join(["d" * 250] * 5)
    write_files(HERE, DATA | {"data/\udcff": b"", f"data/{long}": b"", "data/.gpuyard-cp-0/half": b""})
    for name, to in {"file": elsewhere / "blob", "folder": elsewhere, "broken": "none", "sub/circle": ".."}.items():
        Path("data", name).symlink_to(to)
    os.mkfifo("data/pipe")
    said = shell.cp("data", "c:work/", expect=1)
    assert shell.objects("work/") == DATA | {"data/file": b"3", "data/folder/blob": b"3"}
    reasons = ("link to nothing", "folder that it is in", "not a regular file", "not UTF-8", "1,024 bytes", "5 files")
    assert [each for each in reasons if each not in said] == []


def test_an_upload_never_makes_a_key_both_a_file_and_a_folder(shell):
    write_files(HERE, DATA)
    shell.put(before := {"x/a/inner": b"", "x/sub": b""}, "work/")
    said = shell.cp("data", "c:work/x", expect=1)
    assert ("a: the cluster has a folder" in said, "sub/b: work/x/sub is a file" in said) == (True, True)
    assert "work/x/sub is a file" in shell.cp("data/a", "c:work/x/sub/deeper/", expect=1)
    assert shell.objects("work/") == before


def test_a_copy_that_cannot_fit_does_not_begin(shell, requests, monkeypatch):
    shell.put(DATA, "work/")
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=2))
    assert "needs 3 B more" in shell.cp("c:work/data", "out", expect=1)
    assert (requests, names_in("out")) == ([], [])


def test_a_disk_that_fills_up_keeps_the_old_file(shell, monkeypatch):
    def full(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_files(HERE, {"out/a": b"old"})
    shell.put(DATA, "work/")
    monkeypatch.setattr(steps, "flush_to_disk", full)
    assert "The disk is full" in shell.cp("c:work/data", "out", expect=1)
    assert read_files(HERE) == {"out/a": b"old"}


def test_a_copy_stops_when_everything_fails(shell, requests, monkeypatch):
    def deny(request):
        raise ClientError({"Error": {"Code": "AccessDenied", "Message": "no"}}, request.operation)

    monkeypatch.setattr(copying, "MOST_FAILURES", 12)
    write_files(HERE / "many", {str(number): b"" for number in range(50)})
    requests.before = deny
    said = shell.cp("many", "c:work/", expect=1)
    assert (said.count("AWS denied PutObject"), "2 more files" in said, "after 12 failures" in said) == (10, True, True)


def test_a_timeout_is_not_blamed_on_the_disk(shell, monkeypatch):
    def time_out(*_):
        raise ConnectTimeoutError(endpoint_url="s3")

    monkeypatch.setattr(ClusterFiles, "file", time_out)
    assert "AWS cannot be reached" in shell.cp("c:work/a", "a", expect=1)


def test_too_many_files_are_refused(shell, monkeypatch):
    monkeypatch.setattr(copying, "MOST_FILES", 1)
    write_files(HERE, DATA)
    shell.put(DATA, "work/")
    for places in (("data", "c:work/x"), ("c:work/data", "x")):
        assert "one at a time" in shell.cp(*places, expect=2)


def test_the_same_copy_does_not_run_twice_at_once(shell):
    write_files(HERE, DATA)
    with open_journal(str(Path("data").resolve()), f"s3://{shell.bucket}/p/work/data"):
        assert "another process" in shell.cp("data", "c:work/", expect=1)


def test_it_says_how_a_job_gets_the_files(shell):
    write_files(HERE, DATA)
    uri = f"s3://{shell.bucket}/p/work/data"
    assert f'datasets:\n      data:\n        "{uri}"' in shell.cp("data", "c:work/")
    shell.configure(datasets={"my-set": Dataset(uri=uri)})
    assert "at $GPUYARD_DATASET_MY_SET/more." in shell.cp("data", "c:work/data/more")
    assert "--name llama finds this at $GPUYARD_CHECKPOINT_DIR/a." in shell.cp("data/a", "c:checkpoints/llama")


def test_with_lustre_files_and_folders_belong_to_the_jobs_user(shell):
    shell.add_lustre()
    write_files(HERE, DATA)
    Path("data/a").chmod(0o700)
    shell.put({"work/in/data/sub/": b""}, Metadata={"file-owner": "2000", "file-permissions": "0040700"})
    assert "at /fsx/work/in/data." in shell.cp("data", "c:work/in/")
    found = {
        name: shell.s3.head_object(Bucket=shell.bucket, Key=f"p/work/{name}")["Metadata"]
        for name in shell.objects("work/")
    }
    assert {each["file-owner"] for each in found.values()} == {"2000"}
    assert {name: each["file-permissions"] for name, each in found.items()} == {
        "in/": "0040755",
        "in/data/": "0040755",
        "in/data/a": "0100755",
        "in/data/sub/": "0040700",
        "in/data/sub/b": "0100644",
    }
