"""Tests that the reports and the help fit 80 columns."""

import re
from dataclasses import replace

import pytest
from rich.cells import cell_len
from typer.testing import CliRunner

from gpuyard.cli.app import build_app
from gpuyard.cli.commands import PANELS
from gpuyard.cli.reports import cost
from gpuyard.cli.reports.cluster import status_text, sweep_text
from gpuyard.cli.reports.plan import checks_table
from gpuyard.cost.bill import bill_of
from gpuyard.cost.live import ActualMonth
from gpuyard.operations.preflight.result import Check
from gpuyard.operations.status_report import SageMakerStatus
from gpuyard.operations.strays import Stray
from gpuyard.operations.sweep import ClusterVerdicts, Sweep, Verdict
from gpuyard.profile import load_profile
from tests.support.profiles import LUSTRE, SAMPLES, write_profile
from tests.support.statuses import LONG_NAME, NOW, REPAIR, busy_cluster, job

COMMANDS = [name for names in PANELS.values() for name in names]
DENIED = "AWS denied DescribeStacks: arn:aws:sts::123456789012:assumed-role/Research/a is not authorized to do that."


def too_wide(text):
    return [line.strip() for line in text.split("\n") if cell_len(line) > 80]


def printed(*arguments):
    done = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_status_sticks_out_only_with_what_must_be_copied():
    training = SageMakerStatus("ml.p5.48xlarge", "spot", 64, [job(LONG_NAME, reason=DENIED)], [job(LONG_NAME).id])
    status = busy_cluster(sagemaker=training, dry_run=True, releasing=DENIED)
    second = replace(status.pools[0], name="preprocessing-and-evaluation", state="starting", reason=DENIED)
    text = status_text(replace(status, pools=[*status.pools, second]), NOW)
    assert too_wide(text) == [status.checkpoints, REPAIR]


def test_sweep_fits_and_leaves_nothing_out():
    verdicts = [Verdict("preprocessing-and-evaluation", "park", DENIED), Verdict(None, "release", "it is due")]
    stray = Stray(
        "file-system", "fs-0123456789abcdef0", "an old one " * 9, "100800 GiB of Lustre", "it is unread", 29.0
    )
    clusters = [ClusterVerdicts(LONG_NAME, 3523.94, 1_358_960.12, True, verdicts, [DENIED]), ClusterVerdicts("lost")]
    text = sweep_text(Sweep("ap-southeast-2", False, clusters, [stray], [DENIED]))
    assert too_wide(text) == []
    words = " ".join(text.split())
    facts = (LONG_NAME, "$3,523.94", "$1,358,960.12", "park (dry run)", "it is due", "lost", stray.id, "it is unread")
    assert ([fact for fact in facts if fact not in words], words.count(DENIED)) == ([], 3)


@pytest.mark.parametrize("region", [("us-east-1", "use1-az4"), ("us-east-2", "use2-az1")], ids=["priced", "unpriced"])
def test_cost_fits_with_all_its_options(tmp_path, region):
    edits = {"name": LONG_NAME, "region": region[0], "network__zone": region[1], "compute__nodes": 64}
    training = {"instance_type": "ml.p5.48xlarge", "nodes": 64}
    file = write_profile(tmp_path, **edits, storage__lustre=LUSTRE, sagemaker=training)
    settings = ("--set", "s3_gb=2000000", "--set", "savings_plan_discount=30", "--set", "purchase_usd_per_node=300000")
    text = printed("cost", file, "--compare", "--hours", "52w", "--against", SAMPLES[0], *settings)
    assert too_wide(text) == []
    assert re.search(r"^ITEM +RUNNING +PARKED +RELEASED +ON SAGEMAKER$", text, re.MULTILINE)


@pytest.mark.parametrize("width", [80, 160])
@pytest.mark.parametrize("file", SAMPLES, ids=lambda file: file.stem)
def test_a_bill_has_every_figure_at_any_width(file, width, monkeypatch):
    for module in ("output", "reports.cost"):
        monkeypatch.setattr(f"gpuyard.cli.{module}.screen_width", lambda: width)
    text = printed("cost", file)
    assert max(map(len, text.split("\n"))) <= width
    figures = [cell for row in cost.bill_rows(bill_of(load_profile(file)))[1:] for cell in row[2:]]
    assert [figure for figure in figures if text.count(figure) < figures.count(figure) and figure] == []
    assert text.count("ITEM") == (2 if width == 80 else 1)


def test_the_actual_cost_fits():
    services = {"Amazon Elastic Compute Cloud - Compute": 1_358_960.12, "Amazon Simple Storage Service": 4_100.5}
    month = ActualMonth(month="2027-01", usd=1_363_060.62, is_estimated=True, by_service=services)
    assert too_wide(cost.actual_text(LONG_NAME, [month]) + "\n" + cost.actual_text(LONG_NAME, [])) == []


def test_preflight_sticks_out_only_with_a_command():
    command = "aws service-quotas request-service-quota-increase --region us-east-1 --service-code ec2 --quota-code L-1"
    checks = [
        Check(name="quota", result="failed", detail=DENIED, fix=f"Ask for more: {command}"),
        Check(name="cost allocation tag", result="warning", detail=DENIED),
    ]
    assert too_wide(checks_table(checks)) == [command]


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_fits_and_cuts_nothing(command):
    text = printed(*command.split(), "--help")
    assert (too_wide(text), re.findall(r"\w(?:\.\.\.|…)$", text, re.MULTILINE)) == ([], [])


def test_help_lists_every_command_under_its_heading():
    sections = dict(re.findall(r"^(\w.*):\n((?:  .*\n)+)", printed("--help"), re.MULTILINE))
    listed = {heading: tuple(re.findall(r"^  (\S+)", sections[heading], re.MULTILINE)) for heading in PANELS}
    assert listed == PANELS
