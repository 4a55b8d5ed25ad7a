"""A cluster with something to say in every field of the reports: its records, and what AWS answers about it.

This runs under the release, and the tests use the golden file that it makes.
"""

from gpuyard.profile import Profile
from gpuyard.profile.stored import METADATA_KEY, encode_sections
from tests.released.modules import job_records as jobs
from tests.released.modules import records as cluster
from tests.released.modules import sagemaker_records
from tests.released.stored import item_of

NAME = "pinned"
# Noon on 15 June 2026.
NOW = 1_781_524_800
FILE_SYSTEM = "fs-0123456789abcdef0"
NODES = ["i-0000000000000000a", "i-0000000000000000b"]
PROFILE = {
    "name": NAME,
    "region": "us-east-1",
    "network": {"zone": "use1-az6"},
    "compute": [
        {"name": "train", "instance_type": "p5.48xlarge", "nodes": 2, "usd_per_node_hour": 50},
        {"name": "spare", "instance_type": "g6.8xlarge", "nodes": 3, "purchase": "spot"},
    ],
    "sagemaker": {"instance_type": "ml.g6.8xlarge", "nodes": 4, "purchase": "spot"},
    "storage": {"lustre": {"capacity_gib": 1200}, "checkpoints": {"prefix": "runs"}},
    "teardown": {"release_after": "1d", "monthly_cap_usd": 50_000},
}


def _pool_records():
    decision = cluster.Decision("keep", "it is held", 4, at=NOW - 30, upcoming=[cluster.Upcoming("idle", NOW + 7200)])
    return [
        cluster.PoolSettings("train", f"{NAME}-train", "p5.48xlarge", 2, "on-demand", node_usd=50),
        cluster.PoolSettings("spare", f"{NAME}-spare", "g6.8xlarge", 3, "spot", node_usd=1),
        cluster.PoolState(
            "train", "up", NOW - 9000, "by hand", hold_until=NOW + 7200, up_since=NOW - 9000, decision=decision
        ),
        cluster.PoolState("spare", "parked", NOW - 5000, "it is idle", "idle"),
        cluster.NodeReport(NODES[0], "train", "ready", NOW - 5, "", ["a slow link"], "active", "GPU 97%", 0),
        cluster.NodeReport(NODES[1], "train", "ready", NOW - 7, "", [], "idle", "a shell", 120),
        cluster.Spend(cluster.CLUSTER, "2026-06", 1234.5, 100.5, NOW - 1),
        cluster.LustreState(cluster.CLUSTER, FILE_SYSTEM, "sg-0123456789abcdef0", NOW - 9500, 0.35),
    ]


def _job_records():
    def spec(name):
        return jobs.JobSpec(name, ["train.py", "--steps", "9"], "code/a.tar.gz", jobs.Storage("bucket", "runs", True))

    def training(kind, name, at, **more):
        where = f"s3://bucket/runs/checkpoints/{name}/"
        return kind(f"{NAME}-{name}", name, ["tune.py"], where, "ml.g6.8xlarge", 4, "spot", 2.5, True, at, at, **more)

    def failed(at, status):
        return jobs.Result("failed", "rank 3 failed", at, 2, jobs.Failure(status, at, ["out of memory"], 3, NODES[0]))

    billed = {"step": "Failed", "running_seconds": 3600, "billed_seconds": 900, "warm_seconds": 360}
    return [
        jobs.Job("train", "live.aaaaaa", "train", spec("live"), 2, 600, NOW - 600),
        jobs.Progress("live.aaaaaa", NODES[0], NOW - 2, 3, "running", NOW - 300, over_tcp=True),
        jobs.Job("spare", "broken.bbbbbb", "spare", spec("broken"), 3, 600, NOW - 8000, result=failed(NOW - 7000, -9)),
        jobs.PastJob(
            *("done.cccccc", "done.cccccc", "train", spec("done"), 2, 600, NOW - 8500),
            result=jobs.Result("succeeded", "every rank ended with status 0", NOW - 8200, 1),
        ),
        training(
            sagemaker_records.TrainingJob, "tuned", NOW - 6000, result=failed(NOW - 2000, 7), is_warm=True, **billed
        ),
        training(sagemaker_records.PastTrainingJob, "older", NOW - 20_000, result=failed(NOW - 15_000, 1), **billed),
    ]


def _stack(kind, **outputs):
    return {
        "StackId": f"arn:aws:cloudformation:us-east-1:123456789012:stack/{NAME}-{kind}/1",
        "StackName": f"{NAME}-{kind}",
        "StackStatus": "CREATE_COMPLETE",
        "RoleARN": "arn:aws:iam::123456789012:role/deploy",
        "Tags": [{"Key": "gpuyard:cluster", "Value": NAME}],
        "Outputs": [{"OutputKey": key, "OutputValue": value} for key, value in outputs.items()],
    }


def _group(pool, nodes):
    return {
        "AutoScalingGroupName": f"{NAME}-{pool}",
        "MinSize": 0,
        "MaxSize": 3,
        "DesiredCapacity": len(nodes),
        "SuspendedProcesses": [],
        "Tags": [{"Key": "gpuyard:cluster", "Value": NAME}, {"Key": "gpuyard:pool", "Value": pool}],
        "Instances": [{"InstanceId": id, "LifecycleState": "InService", "ProtectedFromScaleIn": False} for id in nodes],
    }


def example_cluster():
    stray = {
        "FileSystemId": "fs-0fedcba9876543210",
        "FileSystemType": "LUSTRE",
        "Lifecycle": "AVAILABLE",
        "StorageCapacity": 2400,
        "LustreConfiguration": {"DeploymentType": "SCRATCH_2"},
        "Tags": [{"Key": "Name", "Value": "forgotten"}],
    }
    month = {
        "TimePeriod": {"Start": "2026-06-01"},
        "Estimated": True,
        "Groups": [{"Keys": ["Amazon FSx"], "Metrics": {"UnblendedCost": {"Amount": "12.34"}}}],
    }
    stacks = [_stack("base", CheckpointBucket="bucket"), _stack("lustre", FileSystemId=FILE_SYSTEM)]
    return {
        "name": NAME,
        "now": NOW,
        "profile": PROFILE,
        "items": [item_of(record) for record in (*_pool_records(), *_job_records())],
        "release": item_of(cluster.Release(cluster.CLUSTER, "draining", NOW - 60, NOW - 30, waiting_for="2 files")),
        "answers": {
            "DescribeStacks": {"Stacks": [*stacks, *map(_stack, ("teardown", "compute", "sagemaker"))]},
            "GetTemplate": {"TemplateBody": {"Metadata": {METADATA_KEY: encode_sections(Profile(**PROFILE))}}},
            "DescribeAutoScalingGroups": {"AutoScalingGroups": [_group("train", NODES), _group("spare", [])]},
            "DescribeScalingActivities": {"Activities": []},
            "DescribeInstances": {"Reservations": []},
            "DescribeFileSystems": {"FileSystems": [stray]},
            "DescribeTrainingJob": {
                "TrainingJobStatus": "Failed",
                "SecondaryStatus": "Failed",
                "TrainingTimeInSeconds": 3600,
                "BillableTimeInSeconds": 900,
                "WarmPoolStatus": {"Status": "Available"},
            },
            "GetCostAndUsage": {"ResultsByTime": [month]},
        },
    }
