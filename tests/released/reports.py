"""Runs every command that prints a JSON report, on fixed input. Used under the release and under today's code."""

import contextlib
import copy
import dataclasses
import json
import tempfile
from pathlib import Path
from unittest import mock

from botocore.client import BaseClient
from botocore.exceptions import ClientError
from typer.testing import CliRunner

from gpuyard.cli.app import build_app
from gpuyard.cost.advice import Choice, Task
from gpuyard.cost.compare import Comparison
from gpuyard.cost.live import ActualMonth
from gpuyard.jobs import network_check
from gpuyard.jobs.status import JobStatus
from tests.released.modules import preflight_result, status, sweep
from tests.released.type_schemas import describe, leaves

# The classes whose fields are printed as they are, by the command and the place in its report.
REPORT_CLASSES = {
    "status": status.ClusterStatus,
    "jobs.jobs[]": JobStatus,
    "sweep": sweep.Sweep,
    "check": network_check.NetworkCheck,
    "preflight.checks[]": preflight_result.Check,
    "advise.task": Task,
    "advise.choices[]": Choice,
    "cost.compare": Comparison,
    "cost.months[]": ActualMonth,
}
# One for each rule name that the loader gives; the missing file.yaml gives the last.
WRONG_PROFILES = {
    "value.yaml": "name: wrong\nregion: us-east-1\ncompute: {instance_type: g6.8xlarge, nodes: 0}\n",
    "keys.yaml": "name: wrong\nname: again\ncolour: blue\n",
    "syntax.yaml": "name: [\n",
    "encoding.yaml": "name: \0\n",
    "limits.yaml": "name: " + "[" * 500,
}


def report_types():
    return {path: leaf for where, kind in REPORT_CLASSES.items() for path, leaf in leaves(describe(kind), where)}


def printed(command):
    done = CliRunner().invoke(build_app(), [*command.split(), "--json"])
    assert done.stdout, f"gpuyard {command} printed no report: {done.exception!r} {done.stderr}"
    return json.loads(done.stdout)


@contextlib.contextmanager
def answering(answers):
    """Gives these answers to AWS calls. Any other call goes to the sandbox, so the commands are free to make more."""
    call_the_sandbox = BaseClient._make_api_call

    def call(client, operation, request):
        if operation not in answers:
            return call_the_sandbox(client, operation, request)
        answer = copy.deepcopy(answers[operation])
        if operation == "DescribeStacks" and (name := request.get("StackName")):
            answer["Stacks"] = [each for each in answer["Stacks"] if name in (each["StackName"], each["StackId"])]
            if not answer["Stacks"]:
                raise ClientError({"Error": {"Code": "ValidationError", "Message": "It does not exist"}}, operation)
        return answer

    with mock.patch.object(BaseClient, "_make_api_call", call):
        yield


@contextlib.contextmanager
def state_table(aws, example):
    table = f"gpuyard-{example['name']}"
    aws.dynamodb.create_table(
        TableName=table,
        KeySchema=[{"AttributeName": "pk", "KeyType": "HASH"}, {"AttributeName": "sk", "KeyType": "RANGE"}],
        AttributeDefinitions=[{"AttributeName": key, "AttributeType": "S"} for key in ("pk", "sk")],
        BillingMode="PAY_PER_REQUEST",
    )
    try:
        for item in example["items"]:
            aws.dynamodb.put_item(TableName=table, Item=item)
        yield table
    finally:
        aws.dynamodb.delete_table(TableName=table)


# The release did not ask whether the teardown Lambda, its role and its schedule are still there.
_HEALTHY_TEARDOWN = {
    "ListStackResources": {
        "StackResourceSummaries": [
            {
                "LogicalResourceId": "Id",
                "PhysicalResourceId": "id",
                "ResourceType": kind,
                "ResourceStatus": "CREATE_COMPLETE",
            }
            for kind in ("AWS::Lambda::Function", "AWS::IAM::Role", "AWS::Events::Rule")
        ]
    },
    "GetFunctionConfiguration": {"State": "Active"},
    "GetRole": {"Role": {}},
    "DescribeRule": {"State": "ENABLED"},
}


def _cluster_reports(aws, example):
    name, answers = example["name"], _HEALTHY_TEARDOWN | example["answers"]
    with state_table(aws, example) as table, mock.patch("time.time", return_value=example["now"]):
        with answering(answers):
            found = {command: printed(command) for command in (f"status {name}", f"jobs {name}", "sweep")}
            found |= {command: printed(command) for command in ("status absent", "cost cluster.json --actual")}
        aws.dynamodb.put_item(TableName=table, Item=example["release"])
        with answering(answers):
            found[f"status {name} (releasing)"] = printed(f"status {name}")
    return found


def _profile_reports():
    commands = (
        f"validate cluster.json file.yaml {' '.join(WRONG_PROFILES)}",
        "preflight missing-bucket.json",
        "cost cluster.json --hours 100 --against missing-bucket.json --compare --pool train",
        "advise --params 70B --tokens 1T --mfu 40",
    )
    return {command: printed(command) for command in commands}


def _check_report():
    """The command prints this once its job has ended, which takes nodes and PyTorch."""
    result = {"first": 0, "nodes": 2, "gb_per_second": 1.25, "backend": "nccl"}
    lines = [f"[rank 0] all-reduce: {json.dumps(result)}"]
    return dataclasses.asdict(network_check.judge("p5.48xlarge", lines, ["i-a", "i-b"], ["NCCL runs over TCP"]))


def all_reports(aws, example):
    """By command line. `aws` and the environment must lead to a sandbox."""
    missing_bucket = {
        **{key: example["profile"][key] for key in ("name", "region", "network")},
        "compute": {"instance_type": "g6.8xlarge", "nodes": 1},
        "storage": {"checkpoints": {"bucket": "no-such-bucket"}},
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("cluster.json").write_text(json.dumps(example["profile"]))
        Path("missing-bucket.json").write_text(json.dumps(missing_bucket))
        for name, text in WRONG_PROFILES.items():
            Path(name).write_text(text)
        return _profile_reports() | _cluster_reports(aws, example) | {"check": _check_report()}
