"""What a node does follows fields and stored formats, and never the words of a message."""

import json
import time
from dataclasses import replace

import boto3
import pytest
from botocore.exceptions import ClientError

from gpuyard.node import install, service
from gpuyard.node.accelerators import accelerator_for
from gpuyard.node.agent import Agent
from gpuyard.node.boot import Boot, BootStep
from gpuyard.node.config import NodeConfig, S3Object
from gpuyard.node.job.runner import Runner
from gpuyard.node.log import NodeLog
from gpuyard.node.system import NodeError, System
from gpuyard.runtime.contract import GPUYARD_LINE_PREFIX
from gpuyard.state.records import NodeReport, PoolNotice, StopRequest
from gpuyard.util.clock import Clock
from gpuyard.util.names import Names
from tests.support.accounts import make_table, unique_name
from tests.support.commands import eventually
from tests.support.jobs import job_record

CONFIG = NodeConfig("demo", "main", "us-east-1", "table", "logs", S3Object("b", "k"), gpus=8, efa_devices=32)


@pytest.fixture
def agent(root, aws):
    """An agent whose threads are not started, so that a test runs each of their steps itself."""
    make_table(aws, name := unique_name())
    config = replace(CONFIG, cluster=name, table=name)
    return Agent(config, "i-1", System(root), Clock(), accelerator_for(config, System(root)))


@pytest.mark.parametrize(
    ("step", "activity"), [(BootStep("any words", is_setup=True), "setup"), (BootStep("running setup"), "idle")]
)
def test_a_heartbeat_says_setup_by_the_steps_field(agent, step, activity):
    agent.report_boot_step(step)
    agent._sample()
    agent._heartbeat()
    report = agent.table.get(NodeReport, "i-1")
    assert (report.activity, report.detail) == (activity, step.description)


def test_the_boot_marks_the_setup_script_as_setup(node):
    node.environment["GPUYARD_CLOCK"] = f"{time.time()}:10"
    node.with_setup("sleep 600")
    assert node.start().wait() == 0
    assert node.report_when(lambda report: report.activity == "setup").detail == "running setup"


def test_a_boot_fails_by_its_error_even_if_that_has_no_words(agent, monkeypatch):
    def fail(boot):
        raise NodeError

    monkeypatch.setattr(Boot, "run", fail)
    assert service._boot(agent, NodeLog(agent.aws, "logs", "stream")).status == "failed"


@pytest.mark.parametrize(
    ("key", "text", "announces"),
    [
        ("pool/main/stopping/stop-1", "Any words.", False),
        ("pool/stopping-soon/before/cap", "The pool main is being parked, so save your work now: /stopping/", True),
    ],
)
def test_the_agent_announces_a_stop_unless_an_alerts_key_says_that_it_does(root, agent, key, text, announces):
    (terminal := root / "dev/pts/0").touch()
    agent.table.put(PoolNotice("main", StopRequest("stop-1", 2e9, "parked"), {key: text}))
    agent._follow_notice()
    assert (text in terminal.read_text(), "this node stops by" in terminal.read_text()) == (True, announces)


@pytest.mark.parametrize(
    ("code", "message", "requests"),
    [("NoSuchKey", "", 1), ("NoSuchBucket", "", 1), ("AccessDenied", "for the role NoSuchKey", install.ATTEMPTS)],
)
def test_the_installer_gives_up_early_by_the_errors_code(tmp_path, monkeypatch, code, message, requests):
    made = []

    class RefusingS3:
        def get_object(self, **request):
            made.append(request)
            raise ClientError({"Error": {"Code": code, "Message": message}}, "GetObject")

    monkeypatch.setattr(boto3.Session, "client", lambda *_: RefusingS3())
    monkeypatch.setattr(install, "time", type("NoWaiting", (), {"sleep": lambda seconds: None}))
    (config := tmp_path / "node.json").write_text(json.dumps({"region": "r", "code": {"bucket": "b", "key": "k"}}))
    assert (install.fetch(config, str(tmp_path / "node.zip")), len(made)) == (1, requests)


def test_the_nodes_own_lines_in_a_jobs_log_have_the_prefix_that_the_cli_reads(agent, aws):
    aws.logs.create_log_group(logGroupName=(group := Names(agent.config.cluster).job_logs))
    Runner(agent, pytest.fail)._log_event(job_record(), "any words")
    (event,) = eventually(lambda: aws.logs.filter_log_events(logGroupName=group)["events"])
    assert event["message"] == f"{GPUYARD_LINE_PREFIX}any words" == "gpuyard: any words"
