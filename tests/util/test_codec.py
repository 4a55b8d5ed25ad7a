"""Unions in stored records."""

import json
from dataclasses import dataclass, field
from typing import Literal

import pytest

from gpuyard.util import codec


@dataclass(frozen=True)
class Script:
    path: str = "train.py"


@dataclass(frozen=True)
class Container:
    image: str
    ports: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Example:
    limit: float | Literal["never"] = 0
    nodes: None | int | list[int] = None  # noqa: RUF036 (None need not be the last member)
    program: Script | Container | None = None


@pytest.mark.parametrize(
    "value",
    [
        Example(limit=1.5, nodes=None, program=None),
        Example(limit="never", nodes=2, program=Script("a.py")),
        Example(nodes=[2, 4], program=Container("pytorch", [80])),
    ],
)
def test_every_member_of_a_union_is_read_back(value):
    assert codec.decode(Example, codec.encode(value)) == value


def test_a_key_from_a_later_release_does_not_change_which_member_is_read():
    text = json.dumps({"program": {"image": "pytorch", "added": 1}})
    assert codec.decode(Example, text).program == Container("pytorch")


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"limit": None}, "Example.limit cannot be 'None'"),
        ({"limit": "always"}, "Example.limit cannot be 'always'"),
        ({"nodes": True}, "Example.nodes cannot be 'True'"),
        (
            {"program": {"path": 1, "image": 2}},
            "Example.program.path cannot be '1'; Example.program.image cannot be '2'",
        ),
    ],
)
def test_a_value_that_fits_no_member_is_an_error(stored, message):
    with pytest.raises(ValueError, match="cannot be") as raised:
        codec.decode(Example, json.dumps(stored))
    assert str(raised.value) == message
