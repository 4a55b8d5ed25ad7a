"""Tests the CLI with closed or unusual standard streams, as a cron job or a CI system may start it."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.commands import run
from tests.support.profiles import ROOT

# This profile has a warning.
PROFILE = ROOT / "profiles/p5-pretrain.yaml"
PRELUDE = "from gpuyard.cli.output import confirm, prepare_streams; prepare_streams()"


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


def test_work_goes_on_when_nobody_reads_its_messages(closed_pipe):
    done = subprocess.run(
        ["gpuyard", "cost", PROFILE, "--json"], stdout=subprocess.PIPE, stderr=closed_pipe, check=True
    )
    assert json.loads(done.stdout)["items"]


def test_a_report_that_nobody_reads_ends_quietly(closed_pipe):
    done = subprocess.run(["gpuyard", "--version"], stdout=closed_pipe, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (1, b"")


def test_without_standard_error_warnings_stay_out_of_the_json():
    assert "warning" in run("gpuyard", "cost", PROFILE, "--json").stderr
    assert json.loads(run("bash", "-c", '"$@" 2>&-', "-", "gpuyard", "cost", PROFILE, "--json").stdout)["items"]


def test_without_standard_input_a_question_has_no_answer():
    code = f"{PRELUDE}\ntry: confirm('Go?', yes=False)\nexcept Exception as error: print(error)"
    assert "Give --yes" in run("bash", "-c", '"$@" <&-', "-", sys.executable, "-c", code).stdout


def test_bars_do_not_end_a_report_in_another_encoding():
    command = ("gpuyard", "cost", ROOT / "profiles/smallest.yaml", "--compare")
    assert "Assumptions" in run(*command, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
