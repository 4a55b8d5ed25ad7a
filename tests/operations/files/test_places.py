from pathlib import Path

import pytest

from gpuyard.operations.files.places import ClusterPlace, LocalPlace, parse_place
from gpuyard.util.errors import InputError


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("demo:work/a b", ClusterPlace("demo", "work/a b", False)),
        ("demo:./work//a/", ClusterPlace("demo", "work/a", True)),
        ("demo:", ClusterPlace("demo", "", True)),
        (
            "../profiles/big.yaml:checkpoints/x/12:30",
            ClusterPlace("../profiles/big.yaml", "checkpoints/x/12:30", False),
        ),
        ("data", LocalPlace(Path("data"), False)),
        ("..", LocalPlace(Path(".."), True)),
        ("./demo:work/", LocalPlace(Path("demo:work"), True)),
        ("runs/12:30", LocalPlace(Path("runs/12:30"), False)),
    ],
)
def test_a_place_is_read(text, place):
    assert parse_place(text) == place


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "cannot be empty"),
        ("demo:checkpoint/a", "demo:checkpoints/a"),
        ("demo:/fsx/work/a", "demo:work/a"),
        ("demo:code/a", "unknown place"),
        ("demo:workshop", "unknown place"),
        (":work", "unknown place"),
        ("12:30.txt", "Put ./ before"),
        ("s3://bucket/work", "is a URL"),
        ("demo:work/../../other/work", "leave the cluster's prefix"),
        ("demo:work/\udcff", "UTF-8"),
        ("demo:work/" + "é" * 600, "1,024 bytes"),
    ],
)
def test_a_bad_place_is_refused_with_the_fix(text, words):
    with pytest.raises(InputError, match=words):
        parse_place(text)
