"""Tests tables, wrapping and colour, in a pipe and on a terminal."""

import os
import random
import re
import sys
from typing import get_args, get_type_hints

import pytest
from rich.cells import cell_len

from gpuyard.cli import output
from gpuyard.cli.output import Verbatim, say, table, wrap
from gpuyard.jobs.status import JobState
from gpuyard.operations.preflight.result import Check
from gpuyard.operations.status_report import NodeStatus, State
from tests.support.commands import run
from tests.support.profiles import SAMPLES
from tests.support.statuses import OnTerminal

PROSE = "the node has stopped reporting, and its job will be started again on another one " * 2
COMMAND = "aws service-quotas request-service-quota-increase --region us-east-1 --service-code ec2 --quota-code L-1"
SCRIPT = r"""
from rich.progress import BarColumn
from gpuyard.cli.output import *
theirs = "[red]:smile:\x1b[2J"
with progress_bars(BarColumn()) as bars:
    bars.add_task("copying " + theirs)
    bars.refresh()
    say("warning: " + theirs + " long" * 30)
    rows = [("a", "failed", theirs + " wide" * 30), ("b", "running", "it failed once")]
    show(table(rows, header=("JOB", "STATE", "")))
say_error("It has not worked.")
"""


def without_codes(text):
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\r", "", text)


def test_a_table_that_fits_is_only_aligned():
    rows = [("a", 5, ""), ("\u640d\u5931", 1000, "two words")]
    assert table(rows, "  ", header=("JOB", "NODES", ""), right=(1,)).split("\n") == [
        "  JOB   NODES",
        "  a         5",
        "  \u640d\u5931   1000  two words",
    ]
    assert table([]) == ""


def test_prose_wraps_inside_its_column():
    first, *later = table([("Why", PROSE)]).split("\n")
    assert later
    assert all(re.match(r" {5}\w", line) for line in later)
    assert " ".join([first, *later]).split() == ["Why", *PROSE.split()]


def test_columns_without_room_go_below_their_row_with_their_heading():
    rows = [("j" * 30, "running", "c" * 20, "a note")]
    assert table(rows, header=("JOB", "STATE", "CHECKPOINT", ""), width=50).split("\n") == [
        f"{'JOB':30}  STATE",
        f"{'j' * 30}  running",
        f"  CHECKPOINT: {'c' * 20}",
        "  a note",
    ]


@pytest.mark.parametrize(
    ("cell", "whole"),
    [
        (f"It is in s3://{'a-b/' * 30} now", f"s3://{'a-b/' * 30}"),
        (f"{PROSE}run `{COMMAND}` first", f"`{COMMAND}`"),
        (f"{PROSE}or run: {COMMAND}", COMMAND),
        (COMMAND, COMMAND),
        (Verbatim(PROSE.strip()), PROSE.strip()),
    ],
    ids=["uri", "backticks", "colon", "cell", "verbatim"],
)
@pytest.mark.parametrize("place", [0, 1, 2])
def test_what_someone_would_copy_stays_whole(cell, whole, place):
    row = ["first", PROSE]
    row.insert(place, cell)
    assert whole in table([row], header=("A", "B", "C"))


def test_a_sentence_about_gpuyard_is_not_taken_for_a_command():
    assert wrap("error: gpuyard cannot read the table", width=21) == "error: gpuyard cannot\nread the table"
    assert wrap("Then run: gpuyard status demo", width=21) == "Then run:\ngpuyard status demo"
    assert wrap("Run: gpuyard cancel demo job --now", width=21) == "Run:\ngpuyard cancel demo job --now"


def test_random_tables_fit_and_lose_no_word():
    chance = random.Random(1)

    def cell():
        words = (
            chance.choice("ab\u640d") * chance.choice([1, 3, 5, 8, 17]) for _ in range(chance.choice([0, 1, 2, 20]))
        )
        return " ".join(words)

    for _ in range(300):
        columns, width = chance.randint(1, 8), chance.randint(40, 120)
        rows = [[cell() for _ in range(columns)] for _ in range(3)]
        text = table(rows, "  ", width=width)
        assert max(map(cell_len, text.split("\n"))) <= width, text
        assert sorted(text.split()) == sorted(" ".join(map(" ".join, rows)).split())


def test_wrapping_keeps_indentation_and_empty_lines():
    assert wrap("one two three\n\n  four five six", "> ", width=13) == "> one two\n> three\n\n>   four five\n>   six"


def test_a_message_in_a_pipe_stays_one_line(capsys):
    say(PROSE)
    assert capsys.readouterr().err == f"{PROSE}\n"


def test_a_pipe_gets_80_columns_and_no_escape_code_whatever_the_environment_says():
    forcing = {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "COLUMNS": "200"}
    done = run(sys.executable, "-c", SCRIPT, env=os.environ | forcing)
    assert "\x1b" not in done.stdout + done.stderr
    assert 70 < max(map(len, done.stdout.split("\n"))) <= 80
    assert done.stderr == "warning: [red]:smile:\\x1b[2J" + " long" * 30 + "\nIt has not worked.\n"


def test_a_terminal_gets_its_width_and_our_colours_and_nobody_elses():
    with OnTerminal(sys.executable, "-c", SCRIPT, columns=110) as terminal:
        text = terminal.read()
    for painted in ("33mwarning", "31mfailed", "32mrunning", "1mJOB  STATE", "31mIt has not worked."):
        assert f"\x1b[{painted}\x1b[0m" in text
    assert ("it failed once" in text, "\x1b[2J" in text) == (True, False)
    for start in ("copying ", "warning: ", "failed   "):
        assert f"{start}[red]:smile:\\x1b[2J" in without_codes(text)
    lines = [without_codes(line.rpartition("\r")[2]) for line in text.split("\n")]
    assert 100 < max(map(len, lines)) <= 110


def test_every_state_has_a_colour(monkeypatch):
    monkeypatch.setattr(output, "has_colour", lambda stream: True)
    kinds = (State, JobState, get_type_hints(NodeStatus)["status"], get_type_hints(Check)["result"])
    states = {state for kind in kinds for state in get_args(kind)}
    assert {state for state in states if output.styled(state, sys.stdout) == state} == {"absent"}


def test_no_color_is_obeyed():
    with OnTerminal(sys.executable, "-c", SCRIPT, NO_COLOR="1") as terminal:
        text = terminal.read()
    assert ("failed" in text, re.search(r"\x1b\[[0-9;]*m", text)) == (True, None)


def test_validate_does_not_load_rich():
    assert " rich" not in run(sys.executable, "-X", "importtime", "-m", "gpuyard", "validate", SAMPLES[0]).stderr
