"""Tests the line that each stack gets during a deploy, from events such as CloudFormation documents them."""

import json
import sys
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from botocore.exceptions import ClientError

from gpuyard.cli import app
from gpuyard.cli.stack_lines import StackLines
from gpuyard.cluster.cdk import deploy_assembly, progress_display
from gpuyard.cluster.stack_progress import DeployWatcher
from gpuyard.util.errors import OperationError
from tests.support.profiles import write_profile

NEEDS = {"demo-compute": ["demo-teardown"], "demo-teardown": ["demo-base"], "demo-base": ["demo-base.assets"]}


class Events:
    """Stands in for CloudFormation's client, with pages of two events."""

    def __init__(self):
        self.by_stack, self.error = {}, None

    def add(self, stack, *steps):
        """Each step is `STATUS` for the stack itself or `RESOURCE STATUS`, with any reason after a colon."""
        events = self.by_stack.setdefault(stack, [])
        for step in steps:
            words, _, reason = step.partition(": ")
            name, _, status = words.rpartition(" ")
            event = {"StackId": stack, "EventId": str(len(events)), "ResourceStatus": status}
            event |= {"LogicalResourceId": name or stack, "PhysicalResourceId": name or stack}
            event |= {"ResourceType": "AWS::Some::Thing", "Timestamp": datetime.fromtimestamp(25 * len(events), UTC)}
            events.insert(0, event | ({"ResourceStatusReason": reason} if reason else {}))

    def get_paginator(self, operation):
        return self

    def paginate(self, **request):
        if self.error or (events := self.by_stack.get(request["StackName"])) is None:
            raise ClientError({"Error": {"Message": self.error or "Stack [it] does not exist"}}, "DescribeStackEvents")
        return ({"StackEvents": events[start : start + 2]} for start in range(0, len(events), 2))


@pytest.fixture
def assembly(tmp_path):
    artifacts = {name: {"type": "aws:cloudformation:stack", "dependencies": needs} for name, needs in NEEDS.items()}
    (tmp_path / "manifest.json").write_text(json.dumps({"artifacts": artifacts, "minimumCliVersion": "2.0.0"}))
    for name in NEEDS:
        (tmp_path / f"{name}.template.json").write_text('{"Resources": {"A": {}, "B": {}}}')
    return tmp_path


@pytest.fixture
def events():
    events = Events()
    events.add("demo-base", "CREATE_IN_PROGRESS", "A CREATE_COMPLETE", "CREATE_COMPLETE")
    return events


@pytest.fixture
def watch(assembly, events, capsys):
    """Starts a watcher, and returns a function that polls, or finishes, and returns the new lines."""
    with StackLines().showing() as show:

        def start():
            watcher = DeployWatcher(SimpleNamespace(cloudformation=events), assembly)

            def lines(**ending):
                show(watcher.finish(**ending) if ending else watcher.poll())
                return [" ".join(line.split()) for line in capsys.readouterr().err.splitlines()]

            return lines

        yield start


def test_each_stack_gets_one_line_when_it_ends(watch, events):
    lines = watch()
    assert lines() == []
    events.add("demo-teardown", "REVIEW_IN_PROGRESS", "CREATE_IN_PROGRESS", "A CREATE_IN_PROGRESS")
    assert lines() == ["demo-base unchanged"]
    events.add("demo-teardown", "A CREATE_COMPLETE", "B CREATE_COMPLETE", "CREATE_COMPLETE")
    assert (lines(), lines()) == (["demo-teardown created 2 resources in 1m 40s"], [])
    assert lines(succeeded=True) == ["demo-compute unchanged"]


def test_the_first_failure_is_shown_before_the_rollback_has_ended(watch, events):
    lines = watch()
    events.add("demo-base", "UPDATE_IN_PROGRESS", "A UPDATE_FAILED: No capacity", "B UPDATE_FAILED: Cancelled")
    events.add("demo-base", "UPDATE_ROLLBACK_IN_PROGRESS: The following resource(s) failed to update")
    assert lines() == ["error: demo-base: A (AWS::Some::Thing): No capacity"]
    events.add("demo-base", "UPDATE_ROLLBACK_COMPLETE_CLEANUP_IN_PROGRESS", "UPDATE_ROLLBACK_COMPLETE")
    assert lines(succeeded=False) == ["demo-base failed after 2m 05s"]


def test_a_rollback_that_fails_is_a_second_error(watch, events):
    lines = watch()
    events.add("demo-base", "UPDATE_IN_PROGRESS", "A UPDATE_FAILED: No capacity", "UPDATE_ROLLBACK_IN_PROGRESS")
    events.add("demo-base", "B UPDATE_FAILED: Denied", "UPDATE_ROLLBACK_FAILED: These failed to update: [B]")
    assert lines()[:2] == [
        "error: demo-base: A (AWS::Some::Thing): No capacity",
        "error: demo-base could not be rolled back (`gpuyard status` has the fix): These failed to update: [B]",
    ]


def test_a_cancelled_resource_is_not_the_cause_even_if_its_event_comes_first(watch, events):
    lines = watch()
    events.add("demo-teardown", "CREATE_IN_PROGRESS", "B CREATE_FAILED: Resource creation cancelled")
    events.add("demo-teardown", "A CREATE_FAILED: No capacity", "ROLLBACK_IN_PROGRESS: The following resource(s)")
    assert lines()[1:] == ["error: demo-teardown: A (AWS::Some::Thing): No capacity"]


def test_a_failure_of_no_resource_has_the_stacks_own_reason(watch, events):
    lines = watch()
    events.add("demo-base", "UPDATE_IN_PROGRESS", "UPDATE_ROLLBACK_IN_PROGRESS: Export it is in use")
    assert lines() == ["error: demo-base: Export it is in use"]


def test_deleting_a_stack_that_was_rolled_back_is_no_failure(watch, events):
    lines = watch()
    events.add("demo-base", "DELETE_IN_PROGRESS", "DELETE_COMPLETE", "CREATE_IN_PROGRESS", "CREATE_COMPLETE")
    assert lines() == ["demo-base created in 25s"]


def test_a_resource_that_a_successful_update_left_behind_is_named(watch, events):
    lines = watch()
    events.add("demo-base", "UPDATE_IN_PROGRESS", "UPDATE_COMPLETE_CLEANUP_IN_PROGRESS", "A DELETE_FAILED: Busy")
    events.add("demo-base", "B DELETE_FAILED: In use", "A DELETE_COMPLETE", "UPDATE_COMPLETE")
    assert lines()[1:] == [
        "warning: demo-base could not delete a resource, which may still bill: B (AWS::Some::Thing): In use"
    ]


@pytest.mark.parametrize("denied_at_first", [False, True])
def test_a_stack_whose_events_cannot_be_read_is_not_called_unchanged(watch, events, denied_at_first):
    events.error = "Denied" if denied_at_first else None
    lines = watch()
    events.error = None if denied_at_first else "Rate exceeded"
    assert (lines(), lines(succeeded=True)) == ([], [f"{name} deployed" for name in reversed(NEEDS)])


def test_ctrl_c_names_the_stack_that_goes_on(assembly, events, capsys):
    def interrupt():
        with StackLines().showing() as show:
            show(watcher.poll())
            raise KeyboardInterrupt

    watcher = DeployWatcher(SimpleNamespace(cloudformation=events), assembly)
    events.add("demo-base", "UPDATE_IN_PROGRESS")
    with pytest.raises(KeyboardInterrupt):
        interrupt()
    assert capsys.readouterr().err.startswith("demo-base is still updating. CloudFormation goes on")


def test_a_pipe_hears_of_a_slow_stack_every_few_minutes(watch, events, monkeypatch):
    lines = watch()
    events.add("demo-base", "UPDATE_IN_PROGRESS", "A UPDATE_IN_PROGRESS")
    assert lines() == []
    monkeypatch.setattr("gpuyard.cli.stack_lines._LONGEST_SILENCE", -1)
    assert lines() == ["demo-base updating 0 done Some::Thing"]


@pytest.fixture
def deploy_with(assembly, events, monkeypatch):
    """Deploys with a shell script in place of the CDK CLI."""

    def deploy(script):
        monkeypatch.setattr("gpuyard.cluster.cdk.find_cli", lambda assembly: ["sh", "-c", script, "cdk"])
        monkeypatch.setattr("gpuyard.aws.clients.Aws.cloudformation", events)
        deploy_assembly(assembly, "us-east-1")

    earlier = progress_display.set(StackLines())
    yield deploy
    progress_display.reset(earlier)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo chatter; echo cannot assume the role >&2; exit 1", "says:\n  cannot assume the role\nFix.*--verbose"),
        ("seq 100; exit 1", "says:\n  81\n"),
        ("exit 7", "ended with status 7"),
    ],
)
def test_a_failure_outside_cloudformation_shows_what_the_cli_said(deploy_with, capfd, script, words):
    with pytest.raises(OperationError, match=words):
        deploy_with(script)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("command", [["deploy"], ["up"], ["check"], ["run", "job.py"]], ids=lambda words: words[0])
def test_each_command_that_can_deploy_has_the_lines_unless_it_is_verbose(command, tmp_path, monkeypatch):
    def note_display(*_):
        displays.append(progress_display.get())
        raise OperationError("This is far enough.")

    (verb, *job), displays = command, []
    (tmp_path / "job.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gpuyard.aws.clients.Aws", note_display)
    for options in ([], ["--verbose"]):
        monkeypatch.setattr(sys, "argv", ["gpuyard", verb, str(write_profile(tmp_path)), *options, "--", *job])
        with pytest.raises(SystemExit):
            app.run()
        assert progress_display.get() is None
    assert [type(each) for each in displays] == [StackLines, type(None)]


def test_the_cli_keeps_the_terminal_if_it_must_ask_for_an_mfa_code(deploy_with, assembly, monkeypatch, capfd):
    (config := assembly / "config").write_text("[default]\nsource_profile = me\n[profile me]\nmfa_serial = device\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    deploy_with("echo MFA token")
    assert capfd.readouterr().err == "MFA token\n"
