"""Tests changes that happen while a command waits for confirmation, and that its messages are true when printed."""

import io
import sys
import time
from dataclasses import replace
from unittest import mock

import pytest

from gpuyard import CLUSTER_REVISION
from gpuyard.aws.clients import Aws
from gpuyard.aws.groups import Groups
from gpuyard.aws.stacks import Stacks
from gpuyard.backends.ec2.client import Ec2Client
from gpuyard.cli.commands.deploy import deploy
from gpuyard.cli.commands.destroy import destroy
from gpuyard.cli.commands.hold import hold
from gpuyard.cli.commands.park import park
from gpuyard.cli.commands.release import release
from gpuyard.cli.commands.run import run
from gpuyard.cli.commands.up import up
from gpuyard.operations.connect import open_cluster
from gpuyard.operations.deploy_plan import plan_deploy
from gpuyard.operations.park import park_pools
from gpuyard.operations.status import cluster_status
from gpuyard.operations.up import start_pools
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
def handle(aws, deployed, monkeypatch):
    """The profile of a cluster with two nodes in `main`, none in `extra`, and no job."""
    monkeypatch.setenv(CLOCK_VARIABLE, f"{time.time()}:100")
    handle = open_cluster(aws, deployed, Clock.from_environment(), print)
    for group in Groups(aws, deployed).find_all():
        handle.table.delete(Job, group.pool)
        Groups(aws, deployed).resize(group, 2 if group.pool == "main" else 0)
    with handle.commands() as commands:
        commands.record_pools()
    return handle


@pytest.fixture
def meanwhile(monkeypatch):
    """Runs an action while the next prompt waits, and then answers the prompt with yes."""

    def arrange(action):
        class Keyboard(io.StringIO):
            def readline(self):
                action()
                return "y\n"

        monkeypatch.setattr(sys, "stdin", Keyboard())

    return arrange


def sizes(handle):
    return {group.pool: group.desired for group in handle.clients.groups.find_all()}


def submit(handle, pool_name="main"):
    chosen = next(each for each in handle.profile.compute if each.name == pool_name)
    Ec2Client(handle).start(chosen, job_record().spec, may_start_pool=True)


@pytest.mark.full
def test_deploy_does_not_delete_a_pool_that_got_a_job_meanwhile(handle, meanwhile, tmp_path):
    edited = write_profile(tmp_path, name=handle.profile.name, **SETTINGS | {"compute": [pool("main")]})
    meanwhile(lambda: submit(handle, "extra"))
    with pytest.raises(InputError, match=r"compute\.extra"):
        deploy(edited, skip_preflight=True)
    assert sizes(handle) == {"main": 2, "extra": 2}


def test_park_does_not_stop_a_job_that_it_did_not_name(handle, meanwhile):
    meanwhile(lambda: submit(handle))
    with pytest.raises(OvertakenError, match="The job bytes has got the pool main meanwhile"):
        park(handle.profile.name, now=True)
    assert sizes(handle)["main"] == 2


@pytest.mark.parametrize("command", [release, destroy])
def test_nothing_is_deleted_under_a_job_and_the_job_is_named_before_any_question(handle, meanwhile, command):
    stacks = Stacks(handle.aws, handle.profile.name).find_all()
    for action in (lambda: submit(handle), lambda: pytest.fail("it asked, although a job runs")):
        meanwhile(action)
        with pytest.raises(OperationError, match="The job bytes has not ended on the pool main"):
            command(handle.profile.name)
    assert (Stacks(handle.aws, handle.profile.name).find_all(), sizes(handle)["main"]) == (stacks, 2)


def test_up_does_not_terminate_nodes_that_it_did_not_mention(handle, meanwhile):
    meanwhile(lambda: start_pools(handle, {"main": 4}))
    with pytest.raises(OvertakenError, match="Someone has resized main to 4 nodes"):
        up(handle.profile.name, pool="main")
    assert sizes(handle)["main"] == 4


def test_run_does_not_start_a_pool_whose_price_it_did_not_show(handle, monkeypatch, tmp_path):
    def parked_during_the_upload(self, *arguments):
        park_pools(handle, ["main"], at_once=True)
        return ()

    (tmp_path / "train.py").write_text("print('step')\n")
    context = mock.Mock()
    context.get_parameter_source.return_value.name = "COMMANDLINE"
    monkeypatch.setattr(Ec2Client, "_warnings", parked_during_the_upload)
    with pytest.raises(OvertakenError, match="was parked meanwhile"):
        run(context, handle.profile.name, ["train.py"], folder=tmp_path, pool="main")
    assert sizes(handle)["main"] == 0


def test_a_command_notices_a_profile_that_was_deployed_meanwhile(handle):
    stale = open_cluster(Aws("us-east-1"), handle.profile.name, handle.clock, print)
    stale.stored = replace(stale.stored, profile=stale.profile.model_copy(update={"tags": {"owner": "me"}}))
    with pytest.raises(OvertakenError, match="deployed another profile"):
        start_pools(stale, {"extra": 2})
    assert sizes(handle)["extra"] == 0


def test_a_cli_that_is_too_old_for_the_cluster_changes_nothing_but_can_still_stop_the_bill(handle, monkeypatch):
    monkeypatch.setattr("gpuyard.cluster.readiness.CLUSTER_REVISION", CLUSTER_REVISION - 1)
    name = handle.profile.name
    for command in (
        lambda: up(name, yes=True),
        lambda: hold(name, "1h"),
        lambda: park(name, yes=True),
        lambda: release(name, yes=True),
        lambda: destroy(name, yes=True),
        lambda: plan_deploy(handle.aws, handle.profile),
        lambda: submit(handle),
        handle.reconcile,
    ):
        with pytest.raises(OperationError, match="Upgrade gpuyard"):
            command()
    assert sizes(handle) == {"main": 2, "extra": 0}
    park(name, now=True, yes=True)
    assert sizes(handle) == {"main": 0, "extra": 0}


def test_release_says_that_everything_outside_the_exported_folders_is_lost(handle, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    with pytest.raises(OperationError, match="Nothing was changed"):
        release(handle.profile.name)
    assert "outside /fsx/checkpoints and /fsx/work is lost" in capsys.readouterr().err


def test_the_hourly_cost_in_status_follows_a_park_and_an_up_without_waiting_for_a_pass(handle):
    def hourly():
        spend = cluster_status(handle.aws, handle.profile.name, handle.clock.now()).spend
        assert spend.hourly_usd == spend.settled_hourly_usd
        return spend.hourly_usd

    handle.reconcile()
    with_nodes = hourly()
    park_pools(handle, ["main"], at_once=True)
    assert with_nodes - hourly() == pytest.approx(handle.hourly_usd(handle.profile.compute[0]), abs=0.5)
    handle.reconcile()
    start_pools(handle, {"main": 2})
    assert hourly() == with_nodes
