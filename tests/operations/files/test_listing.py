import json
import re
from pathlib import Path

import pytest

from gpuyard.operations.files.cluster_files import ClusterFiles
from gpuyard.operations.files.places import parse_place
from gpuyard.operations.ls import list_cluster
from tests.support.files import write_files

FILES = {"x/a": b"1" * 1536, "x/sub/b": b"22", "xy": b""}


def test_a_folder_a_file_and_everything_are_listed(shell):
    shell.put(FILES | {"x/": b"", "x/sub/": b""}, "work/")
    shell.put({"code/secret": b"", "checkpoints/llama/w": b""})
    out, err = shell.gpuyard("ls", "c:work/x")
    assert re.fullmatch(r"MODIFIED UTC +SIZE  NAME\n[\d-]{10} \d\d:\d\d     1\.5 KiB  a\n {30}sub/\n", out)
    assert err == "1 folder and 1 file.\n"
    assert shell.gpuyard("ls", "c:work/x", "-r")[1] == "2 files, 1.5 KiB.\n"
    assert list(shell.ls("c:")) == ["checkpoints/", "work/"]
    assert list(shell.ls("c:", "-r")) == ["checkpoints/llama/w", *(f"work/{name}" for name in FILES)]
    report = json.loads(shell.gpuyard("ls", "c:work/x/a", "--json")[0])
    assert report["uri"] == f"s3://{shell.bucket}/p/work/x/a"
    (entry,) = report["entries"]
    assert re.fullmatch(r"[\d-]{10}T[\d:]{8}Z", entry.pop("modified_at"))
    assert entry == {"name": "a", "type": "file", "bytes": 1536, "link": None}


def test_an_empty_cluster_is_no_error_and_a_wrong_path_is(shell):
    assert (shell.gpuyard("ls", "c:work"), shell.ls("c:checkpoints/")) == (("", "There are no files.\n"), {})
    assert "gpuyard ls c:work/" in shell.gpuyard("ls", "c:work/none", "--json", expect=2)[1]
    assert "write a colon" in shell.gpuyard("ls", "demo", expect=2)[1]


def test_a_local_folder_is_listed_in_the_same_form(shell):
    write_files(Path(), FILES)
    shell.put(FILES, "work/")
    for options in ([], ["-r"]):
        local, stored = (shell.ls(place, *options).values() for place in ("x", "c:work/x"))
        assert [each | {"modified_at": 0} for each in local] == [each | {"modified_at": 0} for each in stored]


@pytest.mark.parametrize("recursive", [False, True])
def test_pages_are_fetched_only_as_they_are_shown(shell, monkeypatch, request, recursive):
    shell.put(dict.fromkeys("abcde", b""), "work/")
    monkeypatch.setitem(ClusterFiles._listed.__kwdefaults__, "page_size", 2)
    calls, events = [], shell.s3.meta.events
    events.register(event := "before-call.s3.ListObjectsV2", count := lambda **_: calls.append(1))
    request.addfinalizer(lambda: events.unregister(event, count))
    entries = list_cluster(shell.handle, parse_place("c:work/"), recursive=recursive).entries
    assert (next(entries).name, len(calls)) == ("a", 1)
    assert ([each.name for each in entries], len(calls)) == (list("bcde"), 3)
