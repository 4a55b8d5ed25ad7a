"""The check with which scripts/demo ends."""

import json

import pytest

from tests.support.commands import run

USUAL = [
    "The pool main will be parked: it is idle.\nWhen: soon",
    "The pool main was parked: idle for 5m.",
    "The cluster will be released: Lustre is deleted after its export.",
    "The cluster was released. Checkpoints and work are in S3",
]
FALSE_ALARM = "The cluster could not be released, and all its data is kept"


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([*USUAL, USUAL[0]], ""),
        ([*USUAL, FALSE_ALARM], FALSE_ALARM),
        (USUAL[:-1], "never sent: The cluster was released"),
    ],
)
def test_the_demo_fails_on_an_alert_too_many_or_too_few(tmp_path, messages, complaint):
    alerts = tmp_path / "alerts.jsonl"
    alerts.write_text("".join(json.dumps({"Message": message}) + "\n" for message in messages))
    printed = run("bash", "scripts/demo_alerts.sh", alerts, expect=1 if complaint else 0).stderr
    assert complaint in printed if complaint else printed == ""
