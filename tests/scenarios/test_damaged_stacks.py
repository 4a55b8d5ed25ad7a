"""Stacks that have failed or are changing: the commands keep the cluster safe, and their advice leads out.

tests/cluster/test_readiness.py has every stack in every status. Here is one case for each way out.
"""

import os
import signal
import subprocess

import pytest

from gpuyard.aws.stacks import resources_of
from gpuyard.cluster.deployed import deployed_policy
from tests.support.accounts import start_deploy
from tests.support.commands import User, eventually, hearing_signals
from tests.support.damage import PATIENT
from tests.support.profiles import LUSTRE, write_profile

pytestmark = pytest.mark.full

SAGEMAKER = {"instance_type": "ml.p5.48xlarge", "nodes": 1}
# For each stack, a resource that is created late, and one before it that a change of tags updates.
LATE = {
    "base": "AWS::SNS::TopicPolicy",
    "teardown": "Custom::GpuyardTableProtection",
    "lustre": "AWS::SSM::Parameter",
    "compute": "Custom::GpuyardPool",
    "sagemaker": "AWS::IAM::Policy",
}
EARLY = {
    "base": "AWS::SNS::Topic",
    "teardown": "AWS::Lambda::Function",
    "lustre": "AWS::FSx::FileSystem",
    "compute": "AWS::AutoScaling::AutoScalingGroup",
    "sagemaker": "AWS::IAM::Role",
}


def profile_with(site, kind, **edits):
    """Lustre and SageMaker only where they play a part, since each stack takes time."""
    lustre = {} if kind in ("teardown", "lustre") else {"storage__lustre": None}
    site.edit_profile(**lustre, sagemaker=SAGEMAKER if kind == "sagemaker" else None, **edits)


def failing(site, kind, action, resource):
    return site.fault(f"fail/{site.stack_name(kind)}.{action}.{resource}", "The test says no")


def interrupted_before(site, kind):
    site.interruption = kind, False
    site.gpuyard("deploy", expect=130)


def review_in_progress(site, kind):
    site.interruption = kind, True
    site.gpuyard("deploy", expect=130)


def rollback_complete(site, kind):
    repair = failing(site, kind, "create", LATE[kind])
    site.gpuyard("deploy", expect=1)
    repair()


def rollback_failed(site, kind):
    repair = failing(site, kind, "delete", EARLY[kind])
    rollback_complete(site, kind)
    repair()


def update_rollback_failed(site, kind):
    site.start()
    repair = failing(site, kind, "update", EARLY[kind])
    profile_with(site, kind, tags={"owner": "me"})
    site.gpuyard("deploy", expect=1)
    repair()


def delete_failed(site, kind):
    """Someone deletes the stack in the console, after the stacks that depend on it."""
    site.start()
    if kind in ("base", "teardown"):
        site.gpuyard("release")
    # Lustre's guard fails by itself.
    repair = failing(site, kind, "delete", EARLY[kind])
    site.delete_stack(kind)
    repair()


def damaged(site, kind, damage):
    """Returns what `status` says about it."""
    profile_with(site, kind)
    damage(site, kind)
    assert site.stack(kind).status == damage.__name__.upper()
    return site.problem(site.stack_name(kind))


@pytest.mark.parametrize(
    ("kind", "damage", "refuses"),
    [
        ("base", review_in_progress, False),
        ("base", rollback_complete, False),
        ("base", rollback_failed, True),
        ("base", update_rollback_failed, True),
        ("base", delete_failed, True),
        ("teardown", review_in_progress, False),
        ("teardown", rollback_failed, False),
        ("teardown", update_rollback_failed, True),
        ("teardown", delete_failed, False),
        ("lustre", review_in_progress, False),
        ("lustre", update_rollback_failed, True),
        ("lustre", delete_failed, True),
        ("compute", rollback_complete, False),
        ("compute", rollback_failed, True),
        ("compute", update_rollback_failed, True),
        ("compute", delete_failed, True),
        ("sagemaker", rollback_failed, False),
        ("sagemaker", delete_failed, False),
    ],
)
def test_the_advice_about_a_failed_stack_leads_to_a_healthy_cluster(site, kind, damage, refuses):
    problem = damaged(site, kind, damage)
    site.try_what_must_always_work()
    for verb in ("deploy", "up", "run") if refuses else ():
        assert problem.endswith(site.gpuyard(verb, expect=1).text.splitlines()[-1])
        assert site.nodes == 0
    site.follow(problem)
    site.assert_healthy()


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("base", review_in_progress),
        ("teardown", rollback_failed),
        ("teardown", update_rollback_failed),
        ("lustre", review_in_progress),
        ("lustre", rollback_failed),
        ("lustre", delete_failed),
    ],
)
def test_a_cluster_with_a_failed_stack_can_be_destroyed(site, kind, damage):
    damaged(site, kind, damage)
    site.destroy()


@pytest.mark.parametrize("kind", ["base", "lustre", "compute", "sagemaker"])
def test_a_rollback_that_cannot_be_continued_has_another_way_out(site, kind):
    problem = damaged(site, kind, update_rollback_failed)
    # Its nodes still bill, so they must still be shown.
    assert "Pool main" in site.gpuyard("status").report
    site.follow(problem, fallback=True)
    site.assert_healthy()
    assert site.stack(kind).status == "CREATE_COMPLETE"


@pytest.mark.parametrize("verb", ["up", "run"])
def test_after_a_deploy_that_was_interrupted_before_teardown_nothing_starts_without_it(site, verb):
    profile_with(site, "compute")
    interrupted_before(site, "teardown")
    assert site.problem("no teardown stack")
    repair = failing(site, "teardown", "create", LATE["teardown"])
    site.gpuyard(verb, expect=1)
    assert site.stack("compute") is None
    repair()
    site.gpuyard(verb)
    assert (site.stack("teardown").status, site.nodes) == ("CREATE_COMPLETE", 1)
    site.gpuyard("cancel", expect=None)
    site.assert_healthy()


def test_the_real_cdk_cli_builds_teardown_first_after_ctrl_c_and_after_a_rollback(site):
    profile_with(site, "compute")
    user, go_on = User(site.sandbox), site.fault(f"hold/{site.stack_name('teardown')}.change-set")
    command = hearing_signals("gpuyard", "deploy", site.profile, "--yes", "--skip-preflight")
    with subprocess.Popen(command, env=site.sandbox.environment, start_new_session=True) as deploy:
        eventually(lambda: deploy.poll() is not None or site.stack("teardown"), seconds=400, pause=1)
        os.killpg(deploy.pid, signal.SIGINT)
    assert (site.stack("teardown").status, site.stack("compute")) == ("REVIEW_IN_PROGRESS", None)
    go_on()
    repair = failing(site, "teardown", "create", LATE["teardown"])
    assert "The test says no" in user.gpuyard("up", site.name, "--yes", expect=1).stderr
    # CDK has asked that for the failure's cause.
    assert site.aws.client("cloudtrail").lookup_events()["Events"] == []
    assert (site.stack("teardown").status, site.stack("compute")) == ("ROLLBACK_COMPLETE", None)
    repair()
    user.gpuyard("up", site.name, "--yes")
    site.assert_healthy()


@pytest.mark.parametrize("lustre", [None, LUSTRE], ids=["plain", "lustre"])
def test_an_up_that_builds_the_pools_for_the_first_time_starts_only_the_one_it_was_asked_for(site, lustre):
    pools = [{"name": name, "instance_type": "p5.48xlarge", "nodes": 1} for name in ("small", "large")]
    site.profile = write_profile(site.folder, name=site.name, compute=pools, storage__lustre=lustre, teardown=PATIENT)
    interrupted_before(site, "compute")
    site.gpuyard("up", "--pool", "small")
    site.await_passes(2)
    assert {group.pool: group.desired for group in site.clients.groups.find_all()} == {"small": 1, "large": 0}


def test_nodes_do_not_start_under_limits_that_a_deploy_never_gave_the_lambda(site):
    profile_with(site, "compute", compute__start=False)
    site.gpuyard("deploy")
    profile_with(site, "compute", compute__start=False, teardown=PATIENT | {"monthly_cap_usd": 5000})
    interrupted_before(site, "teardown")
    site.follow(site.problem("an earlier profile's limits"))
    assert deployed_policy(site.aws, site.stack("teardown")).monthly_cap_usd == 5000
    site.assert_healthy()


def test_nodes_do_not_start_from_a_compute_stack_that_a_deploy_never_reached(site):
    """They would not mount the new file system, and a job would take their own disks for it."""
    site.edit_profile(storage__lustre=None, compute__start=False)
    site.gpuyard("deploy")
    site.edit_profile(compute__start=False)
    interrupted_before(site, "compute")
    for verb in ("up", "run"):
        assert "would not match storage.lustre" in site.gpuyard(verb, expect=1).text
    assert site.nodes == 0
    site.follow(site.problem("did not update"))
    site.assert_healthy()


@pytest.mark.parametrize("ending", ["ROLLBACK_COMPLETE", "ROLLBACK_FAILED"])
def test_no_node_starts_beside_a_file_system_that_is_being_rolled_back(site, ending):
    site.start()
    site.gpuyard("release")
    name = site.stack_name("lustre")
    repairs = [site.fault(f"hold/{name}.ROLLBACK_IN_PROGRESS"), failing(site, "lustre", "create", LATE["lustre"])]
    stuck = failing(site, "lustre", "delete", EARLY["lustre"]) if ending == "ROLLBACK_FAILED" else lambda: None
    start_deploy(site.aws, name, site.template("lustre"), [{"Key": "gpuyard:cluster", "Value": site.name}])
    eventually(lambda: site.stack("lustre").status == "ROLLBACK_IN_PROGRESS", pause=0.1)
    assert "Deploy again when that has ended" in site.gpuyard("deploy", expect=1).text

    def imports():
        (file_system,) = (each for each in resources_of(site.aws, site.stack("lustre")) if each.type == EARLY["lustre"])
        return [task.lifecycle for task in site.clients.file_systems.tasks(file_system.physical_id)]

    # FSx deletes no file system while it imports, which would fail the rollback in both cases.
    eventually(lambda: imports() == ["SUCCEEDED"] * 2, pause=0.1)

    def go_on():
        assert site.nodes == 0
        for repair in repairs:
            repair()

    answer = site.gpuyard("up", on={f"Waiting: {name} is ROLLBACK_IN_PROGRESS": go_on}, expect=None)
    if ending == "ROLLBACK_FAILED":
        assert (answer.status, site.nodes) == (1, 0)
        stuck()
        site.follow(answer.text)
    assert (site.nodes, (site.fsx / "checkpoints/step-1").read_text()) == (1, "weights")


@pytest.mark.parametrize("kind", ["base", "compute"])
def test_while_a_stack_is_updated_park_works_and_up_and_destroy_wait(site, kind):
    profile_with(site, kind)
    site.start()
    name = site.stack_name(kind)
    for round_, verb in enumerate(["up", "destroy"]):
        go_on = site.fault(f"hold/{name}.UPDATE_IN_PROGRESS")
        tags = [{"Key": "gpuyard:cluster", "Value": site.name}, {"Key": "round", "Value": str(round_)}]
        start_deploy(site.aws, name, site.template(kind), tags)
        site.try_what_must_always_work()
        site.gpuyard(verb, on={f"{name} is UPDATE_IN_PROGRESS": go_on})
    site.assert_gone()


def test_no_release_begins_while_up_rebuilds_a_released_cluster(site):
    """The cluster has been parked for longer than release_after, and its new stack is for a while all it has."""
    site.edit_profile(teardown=PATIENT | {"release_after": "5m"})
    site.start()
    site.gpuyard("park")
    eventually(lambda: any("was released" in alert for alert in site.alerts))
    sent = site.alerts
    site.before_executing = lambda kind: site.await_passes(2) if kind in ("lustre", "compute") else None
    site.gpuyard("up")
    site.await_passes(1)
    assert (site.nodes, site.alerts, site.problems) == (1, sent, [])


def test_a_stack_of_the_users_that_imports_from_base_is_named(site):
    profile_with(site, "base", compute__start=False)
    site.gpuyard("deploy")
    parameter = {"Type": "String", "Value": {"Fn::ImportValue": f"gpuyard:{site.name}:VpcId"}}
    resources = {"Vpc": {"Type": "AWS::SSM::Parameter", "Properties": parameter}}
    start_deploy(site.aws, f"own-{site.name}", {"Resources": resources})
    assert f"in use by own-{site.name}" in site.gpuyard("destroy", expect=1).text
    site.aws.cloudformation.delete_stack(StackName=f"own-{site.name}")
    site.destroy()
