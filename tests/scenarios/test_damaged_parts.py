"""Each resource that a person can delete: the commands keep the cluster safe, and their advice leads out."""

import time

import pytest
from botocore.exceptions import ClientError

from gpuyard.operations.connect import open_cluster
from gpuyard.operations.jobs import all_jobs
from gpuyard.state.job_records import Progress
from gpuyard.state.records import CLUSTER, TeardownHeartbeat
from gpuyard.util.durations import HOUR
from tests.support.commands import eventually
from tests.support.damage import PATIENT

pytestmark = pytest.mark.full


def table(site):
    dynamodb, table = site.aws.dynamodb, {"TableName": site.clients.table.name}
    with pytest.raises(ClientError, match="DeletionProtection"):
        dynamodb.delete_table(**table)
    dynamodb.update_table(**table, DeletionProtectionEnabled=False)
    dynamodb.delete_table(**table)


def topic(site):
    site.aws.sns.delete_topic(TopicArn=site.clients.topic.arn)


def bucket(site):
    s3 = site.aws.s3
    for version in s3.list_object_versions(Bucket=site.bucket).get("Versions", []):
        s3.delete_object(Bucket=site.bucket, Key=version["Key"], VersionId=version["VersionId"])
    s3.delete_bucket(Bucket=site.bucket)


def nat_gateway(site):
    site.aws.ec2.delete_nat_gateway(NatGatewayId=site.resource("base", "EC2::NatGateway"))


def _function(site, kind):
    site.aws.client("lambda").delete_function(FunctionName=site.resource(kind, "Lambda::Function"))


def teardown_lambda(site):
    _function(site, "teardown")


def guard_lambda(site):
    _function(site, "lustre")


def pool_lambda(site):
    _function(site, "compute")


def teardown_stack(site):
    assert site.delete_stack("teardown") == "DELETE_COMPLETE"


def disabled_schedule(site):
    site.aws.client("events").disable_rule(Name=site.resource("teardown", "Events::Rule"))


def schedule(site):
    events, rule = site.aws.client("events"), site.resource("teardown", "Events::Rule")
    events.remove_targets(Rule=rule, Ids=["teardown"])
    events.delete_rule(Name=rule)


def alarm(site):
    site.aws.cloudwatch.delete_alarms(AlarmNames=[site.resource("teardown", "CloudWatch::Alarm")])


def file_system(site):
    site.aws.fsx.delete_file_system(FileSystemId=site.resource("lustre", "FSx::FileSystem"))


def mount_parameter(site):
    site.aws.ssm.delete_parameter(Name=site.clients.id.names.lustre_parameter)


def group(site):
    name = site.resource("compute", "AutoScaling::AutoScalingGroup")
    site.aws.autoscaling.delete_auto_scaling_group(AutoScalingGroupName=name, ForceDelete=True)


def launch_template(site):
    site.aws.ec2.delete_launch_template(LaunchTemplateId=site.resource("compute", "EC2::LaunchTemplate"))


# The damage, whether the cluster has Lustre, what `status` says, and whether `up` and `run` then refuse.
CASES = [
    (table, True, "The state table", False),
    (topic, False, "The alert topic", False),
    (bucket, False, "The checkpoint bucket", True),
    (nat_gateway, False, "the NAT gateway nat-", False),
    (teardown_lambda, False, "the teardown Lambda has been deleted", False),
    (teardown_lambda, True, "the teardown Lambda has been deleted", True),
    (teardown_stack, False, "no teardown stack", False),
    (disabled_schedule, False, "schedule is disabled", True),
    (schedule, False, "schedule has been deleted", False),
    (alarm, False, "the alarm", False),
    (file_system, True, "the file system fs-", True),
    (mount_parameter, True, "the parameter /gpuyard/", True),
    (guard_lambda, True, "the Lambda function", False),
    (group, False, "has lost its Auto Scaling group", True),
    (launch_template, False, "the launch template lt-", False),
    (pool_lambda, False, "the Lambda function", False),
]


def deploy_and_damage(site, damage, has_lustre):
    site.edit_profile(**{} if has_lustre else {"storage__lustre": None})
    site.start()
    damage(site)


@pytest.mark.parametrize(
    ("damage", "has_lustre", "words", "refuses"), CASES, ids=[f"{c[0].__name__}{'-lustre' * c[1]}" for c in CASES]
)
def test_the_advice_about_a_deleted_part_leads_to_a_healthy_cluster(site, damage, has_lustre, words, refuses):
    deploy_and_damage(site, damage, has_lustre)
    problem = site.problem(words)
    site.try_what_must_always_work()
    for verb in ("up", "run") if refuses else ():
        assert "`" in site.gpuyard(verb, expect=1).text.splitlines()[-1]
        assert site.nodes == 0
    site.follow(problem)
    if damage is disabled_schedule:
        site.await_passes(1)
    site.assert_healthy()


@pytest.mark.parametrize("damage", [table, topic, teardown_lambda, file_system, guard_lambda, pool_lambda])
def test_a_cluster_that_lacks_a_part_can_be_destroyed(site, damage):
    deploy_and_damage(site, damage, has_lustre=damage not in (topic, pool_lambda))
    site.destroy()


def test_without_its_bucket_a_file_system_goes_only_when_the_loss_is_accepted(site):
    deploy_and_damage(site, bucket, has_lustre=True)
    site.has_saved = False
    # Written now, because the link imports deletions: emptying the bucket may have taken the older file along.
    (only_copy := site.fsx / "checkpoints/step-2").write_text("weights")
    eventually(lambda: any("may not be reaching S3" in alert for alert in site.alerts))
    assert "no file is lost" in site.gpuyard("destroy", expect=1).text
    assert only_copy.read_text() == "weights"
    site.follow(site.gpuyard("deploy", expect=1).text, fallback=True)
    site.assert_gone()


@pytest.mark.parametrize("damage", [table, teardown_lambda])
def test_deploy_repairs_what_up_repairs_and_leaves_the_nodes_running(site, damage):
    site.edit_profile(storage__lustre=None)
    site.start()
    (before,) = site.clients.groups.find_all()
    damage(site)
    site.gpuyard("deploy")
    site.await_passes(1)
    assert (site.clients.groups.find_all(), site.problems) == ([before], [])


def test_a_table_that_was_created_again_is_protected_and_its_lambda_parks(site):
    site.edit_profile(storage__lustre=None)
    site.start()
    table(site)
    assert "recreated the table" in site.gpuyard("up").text
    table(site)
    site.edit_profile(storage__lustre=None, teardown=PATIENT | {"max_uptime": "5m"})
    site.gpuyard("deploy")
    eventually(lambda: site.nodes == 0)


def test_a_lambda_that_is_no_longer_called_is_found_by_its_silence(site):
    site.edit_profile(storage__lustre=None, compute__start=False)
    site.gpuyard("deploy")
    site.aws.client("events").remove_targets(Rule=site.resource("teardown", "Events::Rule"), Ids=["teardown"])

    def is_found_late():
        # Repeated, because a last pass may still be under way.
        site.clients.table.put(TeardownHeartbeat(CLUSTER, time.time() - HOUR))
        return any("has not completed a pass" in problem for problem in site.problems)

    eventually(is_found_late)
    site.assert_healthy()


def test_a_deploy_that_fails_on_a_deleted_lambda_has_a_way_out(site):
    site.start()
    teardown_lambda(site)
    site.edit_profile(teardown=PATIENT | {"max_uptime": "20d"})
    assert "the teardown Lambda has been deleted" in site.gpuyard("deploy", expect=1).text
    site.follow(site.gpuyard("up", expect=1).text, fallback=True)
    site.assert_healthy()


def test_a_guard_that_can_no_longer_answer_does_not_keep_a_file_system_that_is_proved_exported(site):
    site.start()
    site.fault(f"fail/{site.stack_name('lustre')}.delete.Custom::GpuyardLustreGuard", "Its role is gone")
    (site.fsx / "work/late").write_text("late")
    site.destroy()
    assert site.aws.s3.get_object(Bucket=site.bucket, Key=f"{site.name}/work/late")["Body"].read() == b"late"


def test_without_its_association_a_folder_is_kept_until_the_loss_is_accepted(site):
    site.start()
    link = site.resource("lustre", "FSx::DataRepositoryAssociation", "checkpoints")
    site.aws.fsx.delete_data_repository_association(AssociationId=link)
    (only_copy := site.fsx / "checkpoints/step-2").write_text("weights")
    assert "association of /fsx/checkpoints is missing" in site.gpuyard("release", expect=1).text
    # A node is needed to copy the files, so `up` only warns.
    assert link in site.gpuyard("up").text
    assert (site.nodes, only_copy.exists()) == (1, True)
    site.follow(site.problem(link), fallback=True)
    site.assert_healthy()


def test_without_lustres_log_group_a_release_ends_and_says_how_to_go_on(site):
    site.start()
    names = site.clients.id.names
    for name in (names.lustre_logs, names.node_logs, names.job_logs, names.function_logs):
        site.aws.logs.delete_log_group(logGroupName=name)
    assert f"the log group {names.lustre_logs} has been deleted" in site.gpuyard("release", expect=1).text
    site.gpuyard("up")
    site.gpuyard("deploy")
    assert (site.nodes, (site.fsx / "checkpoints/step-1").exists()) == (1, True)
    site.gpuyard("release", "--export-again")
    site.assert_healthy()


def running_job(site):
    site.edit_profile(storage__lustre=None)
    site.start()
    site.clients.table.put(Progress(site.gpuyard("run", "--name", "bytes").report.strip(), phase="running"))


def job_is_live(site):
    return all_jobs(open_cluster(site.aws, site.name, site.sandbox.clock, print))[-1].is_live


def test_the_lambda_ends_a_job_whose_group_was_deleted_and_says_how_to_rebuild(site):
    running_job(site)
    group(site)
    (alert,) = eventually(lambda: [each for each in site.alerts if "has been deleted" in each])
    eventually(lambda: not job_is_live(site))
    site.follow(alert)
    site.assert_healthy()


def without_nodes(site):
    (pool,) = site.clients.groups.find_all()
    site.aws.autoscaling.set_desired_capacity(AutoScalingGroupName=pool.name, DesiredCapacity=0)


@pytest.mark.parametrize("damage", [group, without_nodes])
def test_a_job_that_has_lost_its_nodes_can_be_cancelled_without_the_lambda(site, damage):
    running_job(site)
    teardown_lambda(site)
    damage(site)
    assert f"gpuyard cancel {site.name} bytes" in site.gpuyard("release", expect=1).text
    site.gpuyard("cancel", "bytes")
    assert not job_is_live(site)
    site.gpuyard("release")


def test_destroy_removes_what_guardduty_added_to_the_network(site):
    site.edit_profile(storage__lustre=None)
    site.start()
    ec2, outputs = site.aws.ec2, site.stack("base").outputs
    vpc, tags = outputs["VpcId"], [{"Key": "GuardDutyManaged", "Value": "true"}]
    added = ec2.create_security_group(GroupName=f"GuardDutyManagedSecurityGroup-{vpc}", Description="-", VpcId=vpc)
    endpoint = ec2.create_vpc_endpoint(
        VpcId=vpc,
        VpcEndpointType="Interface",
        ServiceName="com.amazonaws.us-east-1.guardduty-data",
        SubnetIds=[outputs["SubnetId"]],
        SecurityGroupIds=[added["GroupId"]],
    )["VpcEndpoint"]
    ec2.create_tags(Resources=[added["GroupId"], endpoint["VpcEndpointId"]], Tags=tags)
    assert "trying again" not in site.gpuyard("destroy").text
    site.assert_gone()


def test_up_resumes_a_group_that_auto_scaling_has_suspended(site):
    site.edit_profile(storage__lustre=None)
    capacity_returns = site.fault("no-capacity")
    site.gpuyard("deploy")
    (alert,) = eventually(lambda: [each for each in site.alerts if "suspended its launches" in each])
    capacity_returns()
    assert "`gpuyard up` resumes them" in " ".join(site.gpuyard("status").report.split())
    assert site.nodes == 0
    site.follow(alert)
    eventually(lambda: site.nodes == 1)
