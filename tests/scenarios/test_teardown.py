"""The deployed Lambda code on its schedule, real agents, and the commands, in the sandbox."""

import datetime
import json
import re
import subprocess
from pathlib import Path

import pytest

from gpuyard.aws.groups import Groups
from gpuyard.aws.stacks import Stacks
from gpuyard.cost.bill import bill_of
from tests.support.accounts import deploy_assembly, without_schedule
from tests.support.audit import audited_calls, audited_sandbox
from tests.support.commands import User, eventually, run
from tests.support.profiles import LUSTRE, make_profile, pool, write_profile
from tests.support.templates import variant


@pytest.fixture
def user():
    with audited_sandbox(pace=30) as sandbox:
        yield User(sandbox)


def deployed(user, **edits):
    deploy_assembly(user.aws, variant(**edits))
    return user.wait_for("demo", "running")


def busy_node(user):
    """The pool's one node, loaded from its boot on so that it is not parked before the test has looked at it."""
    (controls,) = eventually(lambda: list(user.sandbox.folder.glob("nodes/*/sandbox")))
    (controls / "load").write_text("97")
    return controls.parent


def alert(user, words):
    return eventually(lambda: [text for text in user.alerts if words in text])[0]


def test_a_cluster_is_warned_parked_and_released_by_itself_and_comes_back_with_its_checkpoint(user):
    limits = {"idle_after": "5m", "release_after": "5m"}
    deploy_assembly(user.aws, variant(storage__lustre=LUSTRE, compute__nodes=1, teardown=limits))
    node, first = busy_node(user), user.wait_for("demo", "running")
    (node / "fsx/checkpoints/step-1").write_text("weights")
    (stall := (node / "fsx").resolve().with_suffix(".stalled")).touch()
    (node / "fsx/work/late").write_text("not exported yet")
    eventually(lambda: (user.status("demo")["pools"][0]["decision"] or {}).get("reason", "").startswith("active"))
    (node / "sandbox/load").unlink()

    alert(user, "will be parked: it is idle")
    assert alert(user, "was parked")
    (group,) = user.aws.autoscaling.describe_auto_scaling_groups()["AutoScalingGroups"]
    assert (group["MinSize"], group["DesiredCapacity"]) == (0, 0)
    eventually(lambda: "waiting for export" in (user.status("demo")["releasing"] or ""))
    assert set(Stacks(user.aws, "demo").find_all()) == {"base", "teardown", "lustre"}

    up = ["gpuyard", "up", "demo", "--yes"]
    with subprocess.Popen(up, env=user.sandbox.environment, stderr=subprocess.PIPE, text=True) as waiting:
        assert any("Waiting: a release is under way" in line for line in waiting.stderr)
        stall.unlink()
        assert any("main has asked for 1 node" in line for line in waiting.stderr)
        node = busy_node(user)
    assert waiting.returncode == 0
    assert user.wait_for("demo", "running")["file_system_id"] != first["file_system_id"]
    assert [(node / "fsx" / name).read_text() for name in ("checkpoints/step-1", "work/late")] == [
        "weights",
        "not exported yet",
    ]
    assert {"autoscaling:SetDesiredCapacity", "cloudformation:DeleteStack", "cloudwatch:PutMetricData"} <= {
        call["action"] for call in audited_calls(user.sandbox)
    }


@pytest.mark.full
def test_a_file_that_cannot_be_exported_keeps_lustre_until_the_loss_is_named(user):
    deployed(user, storage__lustre=LUSTRE, compute__nodes=1, teardown__idle_after="never")
    too_deep = (user.nodes[0] / "fsx").resolve() / "checkpoints" / Path(*["x" * 200] * 6)
    too_deep.mkdir(parents=True)
    (too_deep / "weights").touch()
    for flags, words in [
        ((), "logged export failures"),
        (("--export-again",), "export task failed with 1 failed files"),
    ]:
        refusal = user.gpuyard("destroy", "demo", "--yes", *flags, expect=1).stderr
        assert words in refusal
        assert "--lose-unexported-files" in refusal
    links = user.aws.fsx.describe_data_repository_associations()["Associations"]
    assert [link["S3"]["AutoExportPolicy"]["Events"] for link in links] == [["NEW", "CHANGED", "DELETED"]] * 2
    assert "export task failed" in user.status("demo")["problems"][0]
    user.gpuyard("destroy", "demo", "--yes", "--lose-unexported-files")
    assert (user.status("demo")["state"], user.aws.fsx.describe_file_systems()["FileSystems"]) == ("absent", [])


@pytest.mark.full
def test_hold_park_up_and_the_cap_by_command_and_across_a_deploy(user, tmp_path):
    pools = [pool("a", nodes=1), pool("b", nodes=1)]
    deployed(user, compute=pools, teardown__idle_after="never")
    assert "Did you mean" not in user.gpuyard("park", "demo", "--pool", "zzz", expect=2).stderr
    user.gpuyard("hold", "demo", "--for", "2d", "--pool", "a")
    user.gpuyard("park", "demo", "--pool", "b", "--yes")
    before = user.status("demo")
    assert [(each["state"], bool(each["hold_until"])) for each in before["pools"]] == [
        ("running", True),
        ("parked", False),
    ]

    grown = [pool("a", nodes=1), pool("b", nodes=2, root_volume_gib=300)]
    deploy_assembly(user.aws, variant(compute=grown, teardown__idle_after="never"))
    user.gpuyard("up", write_profile(tmp_path, compute=grown), "--pool", "b", "--yes")
    after = user.wait_for("demo", "running")
    assert (after["pools"][0]["hold_until"], after["pools"][1]["ready"]) == (before["pools"][0]["hold_until"], 2)
    assert after["spend"]["usd"] > before["spend"]["usd"] > 0

    watch = ["gpuyard", "status", "demo", "--watch", "--json"]
    with subprocess.Popen(watch, env=user.sandbox.environment, stdout=subprocess.PIPE) as watching:
        assert [json.loads(watching.stdout.readline())["name"] for _ in range(2)] == ["demo"] * 2
        watching.terminate()

    deploy_assembly(user.aws, variant(compute=grown, teardown={"idle_after": "never", "monthly_cap_usd": 1}))
    assert "monthly cap" in user.wait_for("demo", "parked")["pools"][0]["reason"]
    assert "nothing starts" in user.gpuyard("up", "demo", "--yes", expect=1).stderr


@pytest.mark.full
def test_sweep_lists_everything_and_applies_only_to_clusters(user):
    deploy_assembly(
        user.aws, variant(compute__nodes=1, teardown={"max_uptime": "5m", "checkpoint_grace": "0m"}), without_schedule
    )
    ec2, image = user.aws.ec2, user.aws.ec2.describe_images(Owners=["self"])["Images"][0]["ImageId"]
    idle, busy, unmeasured, _ = (
        ec2.run_instances(ImageId=image, InstanceType=kind, MinCount=1, MaxCount=1)["Instances"][0]["InstanceId"]
        for kind in ("p4d.24xlarge", "g5.xlarge", "g4dn.xlarge", "m5.large")
    )
    now = datetime.datetime.fromtimestamp(user.sandbox.clock.now(), datetime.UTC)
    for instance, load in ((idle, 0.1), (busy, 60)):
        points = [
            {
                "MetricName": name,
                "Dimensions": [{"Name": "InstanceId", "Value": instance}],
                "Value": load,
                "Timestamp": now + datetime.timedelta(minutes=minute),
            }
            for name in ("CPUUtilization", "NetworkIn", "NetworkOut")
            for minute in range(-60, 90, 5)
        ]
        user.aws.cloudwatch.put_metric_data(Namespace="AWS/EC2", MetricData=points)
    left = user.aws.fsx.create_file_system(
        FileSystemType="LUSTRE",
        StorageCapacity=1200,
        SubnetIds=[ec2.describe_subnets()["Subnets"][0]["SubnetId"]],
        LustreConfiguration={"DeploymentType": "SCRATCH_2"},
        Tags=[{"Key": "gpuyard:cluster", "Value": "long-gone"}],
    )["FileSystem"]["FileSystemId"]

    def sweep(*flags):
        return json.loads(user.gpuyard("sweep", "--json", *flags).stdout)

    report = eventually(lambda: (report := sweep())["clusters"][0]["verdicts"][0]["action"] == "stop" and report)
    assert report["clusters"][0]["hourly_usd"] == pytest.approx(
        bill_of(make_profile(compute__nodes=1)).hourly_usd("running")
    )
    assert {stray["id"]: stray["verdict"] for stray in report["strays"]} == {
        idle: "CPU and network idle for an hour",
        unmeasured: "unknown: too few metrics",
        left: "left behind by the cluster long-gone",
    }
    assert "$21.96" in user.gpuyard("sweep").stdout
    user.gpuyard("sweep", "--apply", expect=2)
    assert Groups(user.aws, "demo").find_all()[0].desired == 1
    sweep("--apply", "--yes")
    assert (Groups(user.aws, "demo").find_all()[0].desired, len(sweep()["strays"])) == (0, 3)


@pytest.mark.full
def test_an_error_in_one_pool_fails_the_invocation_for_the_alarm(user):
    deployed(user, compute__nodes=1, teardown__idle_after="never")
    damaged = {"pk": {"S": "control"}, "sk": {"S": "pool/main"}, "body": {"S": "{"}}
    user.aws.dynamodb.put_item(TableName="gpuyard-demo", Item=damaged)
    alert(user, "cannot evaluate the pool main")
    eventually(
        lambda: (
            "OperationError: the pool main"
            in str(user.aws.logs.filter_log_events(logGroupName="/gpuyard/demo/functions")["events"])
        )
    )
    assert "pool/main" in user.status("demo")["problems"][0]
    user.gpuyard("park", "demo", "--yes")
    assert (user.status("demo")["state"], user.status("demo")["problems"]) == ("parked", [])


@pytest.mark.full
def test_the_demo():
    printed = run("scripts/demo")
    assert not re.search(r"\(node:\d+\)|Node\.js|node version", printed.stdout + printed.stderr, re.IGNORECASE)
    assert all(
        words in printed.stdout + printed.stderr
        for words in ("will be parked", "was released", "the weights at step 1000")
    )
