"""Tests the screens of `gpuyard status --watch`, and the loop that shows them."""

import re
import signal
import sys
from dataclasses import replace

import pytest
from rich.cells import cell_len

from gpuyard.cli.reports.live_view import Reading, live_view
from gpuyard.operations.status_report import ClusterStatus, GpuStatus
from tests.support.commands import run
from tests.support.profiles import ROOT
from tests.support.statuses import NOW, OnTerminal, busy_cluster, node

# This runs the real command. Each line that is typed lets one reading happen, and says how it ends.
SCRIPT = """
import select, sys
from botocore.exceptions import EndpointConnectionError
from gpuyard.cli import main
from gpuyard.cli.commands import status as command
from gpuyard.operations import status
from tests.support.statuses import busy_cluster

keyboard = open(0, "rb", buffering=0)

def cluster_status(*arguments, **options):
    # input() can lose a signal: it discards what a handler raises while it flushes the output, and Python runs no
    # handler for a signal that came just before a wait until that wait ends. The command's own waits all end.
    while not select.select([keyboard], [], [], 0.05)[0]:
        pass
    answer = keyboard.readline().decode().strip()
    if answer == "down":
        raise EndpointConnectionError(endpoint_url="[red]nowhere")
    return busy_cluster(answer)

status.cluster_status, command._WATCH_SECONDS = cluster_status, 0
sys.argv[1:] = ["status", "demo", "--watch", *sys.argv[1:]]
main()
"""
ENTER_SCREEN, LEAVE_SCREEN = "\x1b[?1049h", "\x1b[?1049l"


def view(status, width=80, height=24, age=3, error=""):
    return live_view(Reading(status, NOW - age, error), NOW, width, height)


def with_nodes(*nodes):
    status = busy_cluster("demo", problems=[])
    return replace(status, pools=[replace(status.pools[0], instances=list(nodes))])


def watching(*flags, **environment):
    return OnTerminal(sys.executable, "-c", SCRIPT, *flags, PYTHONPATH=str(ROOT), **environment)


def test_a_usual_window_shows_the_spend_the_jobs_and_the_nodes_that_need_a_look():
    text = view(busy_cluster("demo", problems=[]))
    facts = ("$358,960.12 of $500,000.00", "72% spent", "running, attempt 3", "$10,567.68 so far", "1. ablation-1")
    assert [fact for fact in facts if fact not in text] == []
    assert re.findall(r"i-0+(\w\w) ", text)[:3] == ["3f", "3e", "3d"]
    assert "ready  ██▁███▅█  80%  69/80 GiB" in text
    assert text.count("i-0") + int(re.search(r"and (\d+) more: ", text)[1]) == 64


def test_a_large_window_shows_everything():
    text = view(busy_cluster(), 160, 100)
    assert (text.count("i-0"), text.count("ablation"), "Fix the cause" in text, "more" in text) == (64, 7, True, False)


@pytest.mark.parametrize("width", [1, 20, 50, 80, 200])
@pytest.mark.parametrize("height", [1, 5, 12, 24, 60])
def test_the_view_fits_any_window(width, height):
    lines = view(busy_cluster(), width, height, error="AWS cannot be reached.").split("\n")
    assert (len(lines) <= height, max(map(cell_len, lines)) <= width) == (True, True)


def test_a_problem_without_room_is_counted_and_leaves_its_lines_to_the_nodes():
    text = view(busy_cluster("demo", problems=["long " * 500]))
    assert ("1 not shown" in text, text.count("\n")) == (True, 23)


def test_a_node_without_readings_shows_what_its_agent_does_report():
    text = view(with_nodes(node(1, ())))
    assert ("ready  active: GPU at 97%" in text, "MEMORY" in text) == (True, False)


def test_odd_readings_are_shown():
    gpus = [GpuStatus(-5, None), GpuStatus(100, None), GpuStatus(250, None)]
    assert re.search(r"▁██ +115%$", view(with_nodes(node(1, gpus=gpus))), re.MULTILINE)


def test_an_absent_cluster_has_a_view():
    assert view(ClusterStatus("demo", "us-east-1", "absent")).startswith("demo in us-east-1  absent")


def test_a_reading_that_is_not_renewed_is_called_stale():
    assert ["stale" in view(busy_cluster(), age=age) for age in (20, 90)] == [False, True]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_the_view_outlasts_an_error_and_gives_the_screen_back(ending):
    with watching() as terminal:
        terminal.type("first\n")
        assert ENTER_SCREEN in terminal.read(until="first in ap-southeast-2")
        terminal.type("down\n")
        terminal.read(until="this view is stale. AWS cannot be reached")
        assert "[red]nowhere" in terminal.read(until="$358,960.12")
        terminal.type("second\n")
        terminal.read(until="second in ap-southeast-2")
        assert "stale" not in terminal.read(until="$358,960.12")
        terminal.process.send_signal(ending)
        rest = terminal.read()
        assert terminal.process.wait() == 128 + ending
    assert (LEAVE_SCREEN in rest, "\x1b[?25h" in rest, "Traceback" in rest) == (True, True, False)


def test_an_error_at_the_start_ends_the_command():
    with watching() as terminal:
        terminal.type("down\n")
        text = terminal.read()
        assert (terminal.process.wait(), "AWS cannot be reached" in text, ENTER_SCREEN in text) == (1, True, False)


@pytest.mark.parametrize(
    ("flags", "term", "start"), [(["--json"], "xterm", '{"name": "%s"'), ([], "dumb", "%s in ap-southeast-2 is")]
)
def test_json_and_a_terminal_that_cannot_be_redrawn_get_one_report_after_another(flags, term, start):
    with watching(*flags, TERM=term) as terminal:
        terminal.type("first\nsecond\n")
        text = terminal.read(until=start % "second")
    assert (start % "first" in text, "\x1b" in text) == (True, False)


def test_a_pipe_gets_one_report_after_another_until_an_error():
    text = run(sys.executable, "-c", SCRIPT, stdin="first\nsecond\ndown\n", expect=1).stdout
    assert (text.startswith("first in "), "\n\nsecond in " in text, "\x1b" in text) == (True, True, False)
