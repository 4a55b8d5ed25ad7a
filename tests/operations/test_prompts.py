"""What changes while a command waits for an answer, and whether what a command says is true when it says it."""

import io
import sys
import time
from dataclasses import replace

import pytest

from gpuyard import CLUSTER_REVISION
from gpuyard.aws.clients import Aws
from gpuyard.aws.groups import find_groups, resize
from gpuyard.aws.stacks import find_stacks
from gpuyard.backends.ec2.client import Submission
from gpuyard.cli import account, lifecycle, running
from gpuyard.cluster.handle import ClusterHandle
from gpuyard.operations.deploy import plan_deploy
from gpuyard.operations.status import cluster_status
from gpuyard.state.job_records import Job
from gpuyard.util.clock import CLOCK_VARIABLE, Clock
from gpuyard.util.errors import InputError, OperationError, OvertakenError
from tests.support.accounts import deploy_assembly, unique_name, without_schedule
from tests.support.commands import aws_in
from tests.support.jobs import job_record
from tests.support.profiles import LUSTRE, pool, write_profile
from tests.support.templates import variant

SETTINGS = {"compute": [pool("main"), pool("extra", start=False)], "storage__lustre": LUSTRE}


@pytest.fixture(scope="module")
def deployed(shared_sandbox):
    deploy_assembly(aws_in(shared_sandbox), variant(name=(name := unique_name()), **SETTINGS), without_schedule)
    return name


@pytest.fixture
def operator(aws, deployed, monkeypatch):
    """Of a cluster with two nodes in `main`, none in `extra`, and no job."""
    monkeypatch.setenv(CLOCK_VARIABLE, f"{time.time()}:100")
    operator = ClusterHandle(aws, deployed, Clock.from_environment(), print)
    for group in find_groups(aws, deployed):
        operator.cloud.table.delete(Job, group.pool)
        resize(aws, group, 2 if group.pool == "main" else 0)
    with operator.commands() as commands:
        commands.record_pools()
    return operator


@pytest.fixture
def meanwhile(monkeypatch):
    """Does something while the next question waits, and then answers it with yes."""

    def arrange(action):
        class Keyboard(io.StringIO):
            def readline(self):
                action()
                return "y\n"

        monkeypatch.setattr(sys, "stdin", Keyboard())

    return arrange


def sizes(operator):
    return {group.pool: group.desired for group in operator.cloud.groups()}


def submit(operator, pool_name="main"):
    chosen = next(each for each in operator.profile.compute if each.name == pool_name)
    Submission(operator, chosen, job_record().spec).place(job_record().spec, may_start_pool=True)


def test_deploy_does_not_delete_a_pool_that_got_a_job_meanwhile(operator, meanwhile, tmp_path):
    edited = write_profile(tmp_path, name=operator.profile.name, **SETTINGS | {"compute": [pool("main")]})
    meanwhile(lambda: submit(operator, "extra"))
    with pytest.raises(InputError, match=r"compute\.extra"):
        account.deploy(edited, skip_preflight=True)
    assert sizes(operator) == {"main": 2, "extra": 2}


def test_park_does_not_stop_a_job_that_it_did_not_name(operator, meanwhile):
    meanwhile(lambda: submit(operator))
    with pytest.raises(OvertakenError, match="The job bytes was submitted to main meanwhile"):
        lifecycle.park(operator.profile.name, now=True)
    assert sizes(operator)["main"] == 2


@pytest.mark.parametrize("command", [lifecycle.release, lifecycle.destroy])
def test_nothing_is_deleted_under_a_job_and_the_job_is_named_before_any_question(operator, meanwhile, command):
    stacks = find_stacks(operator.cloud.aws, operator.profile.name)
    for action in (lambda: submit(operator), lambda: pytest.fail("it asked, although a job runs")):
        meanwhile(action)
        with pytest.raises(OperationError, match="The job bytes has not ended on the pool main"):
            command(operator.profile.name)
    assert (find_stacks(operator.cloud.aws, operator.profile.name), sizes(operator)["main"]) == (stacks, 2)


def test_up_does_not_terminate_nodes_that_it_did_not_mention(operator, meanwhile):
    meanwhile(lambda: operator.up({"main": 4}))
    with pytest.raises(OvertakenError, match="Someone has taken main to 4 nodes"):
        lifecycle.up(operator.profile.name, pool="main")
    assert sizes(operator)["main"] == 4


def test_run_does_not_start_a_pool_whose_price_it_did_not_show(operator, monkeypatch, tmp_path):
    def parked_during_the_upload(self):
        operator.park(["main"], at_once=True)
        return ()

    (tmp_path / "train.py").write_text("print('step')\n")
    monkeypatch.setattr(Submission, "warnings", parked_during_the_upload)
    with pytest.raises(OvertakenError, match="was parked meanwhile"):
        running.run(operator.profile.name, ["train.py"], folder=tmp_path, pool="main")
    assert sizes(operator)["main"] == 0


def test_a_command_notices_a_profile_that_was_deployed_meanwhile(operator):
    stale = ClusterHandle(Aws("us-east-1"), operator.profile.name, operator.clock, print)
    stale.stored = replace(stale.stored, profile=stale.profile.model_copy(update={"tags": {"owner": "me"}}))
    with pytest.raises(OvertakenError, match="deployed another profile"):
        stale.up({"extra": 2})
    assert sizes(operator)["extra"] == 0


def test_a_cli_that_is_too_old_for_the_cluster_changes_nothing_but_can_still_stop_the_bill(operator, monkeypatch):
    monkeypatch.setattr("gpuyard.cluster.readiness.CLUSTER_REVISION", CLUSTER_REVISION - 1)
    name = operator.profile.name
    for command in (
        lambda: lifecycle.up(name, yes=True),
        lambda: lifecycle.hold(name, "1h"),
        lambda: lifecycle.park(name, yes=True),
        lambda: lifecycle.release(name, yes=True),
        lambda: lifecycle.destroy(name, yes=True),
        lambda: plan_deploy(operator.cloud.aws, operator.profile),
        lambda: submit(operator),
        operator.one_pass,
    ):
        with pytest.raises(OperationError, match="Upgrade gpuyard"):
            command()
    assert sizes(operator) == {"main": 2, "extra": 0}
    lifecycle.park(name, now=True, yes=True)
    assert sizes(operator) == {"main": 0, "extra": 0}


def test_release_says_that_everything_outside_the_linked_folders_is_lost(operator, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    with pytest.raises(OperationError, match="Nothing was changed"):
        lifecycle.release(operator.profile.name)
    assert "outside /fsx/checkpoints and /fsx/work is lost" in capsys.readouterr().err


def test_the_hourly_cost_in_status_follows_a_park_and_an_up_without_waiting_for_a_pass(operator):
    def hourly():
        spend = cluster_status(operator.cloud.aws, operator.profile.name, operator.clock.now()).spend
        assert spend.hourly_usd == spend.settled_hourly_usd
        return spend.hourly_usd

    operator.one_pass()
    with_nodes = hourly()
    operator.park(["main"], at_once=True)
    assert with_nodes - hourly() == pytest.approx(operator.hourly_usd(operator.profile.compute[0]), abs=0.5)
    operator.one_pass()
    operator.up({"main": 2})
    assert hourly() == with_nodes
