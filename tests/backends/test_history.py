"""The commands read only as much of a long history as they need, on every backend, and `--json` stays complete."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from gpuyard.backends.sagemaker.records import PastTrainingJob
from gpuyard.backends.sagemaker.request import training_job_name
from gpuyard.cli.app import build_app
from gpuyard.jobs.status import RECENT_JOBS
from gpuyard.operations.connect import open_cluster
from gpuyard.operations.jobs import wanted_job
from gpuyard.state.history import with_entry
from gpuyard.state.job_records import PastJob, Result
from gpuyard.util import codec
from gpuyard.util.clock import Clock
from gpuyard.util.errors import InputError
from tests.support.accounts import deploy_assembly, unique_name, without_schedule
from tests.support.jobs import SMALL_TYPE, job_record
from tests.support.profiles import pool
from tests.support.templates import variant

BATCH = 25


def past_job(cluster, number):
    """Every third job has run on SageMaker. Each has cost a dollar, and the names do not sort as the times do."""
    name, at, owner = f"{number % 7}-job_{number}", 1e9 + 100 * number, ("ana", "ben")[number % 2]
    result = Result("succeeded", "done", at + 60, attempts=1)
    if number % 3:
        job = replace(job_record(name=name), submitted_at=at, result=result, owner=owner, cost_usd=1)
        return PastJob(**vars(job) | {"name": f"{name}.abc123", "id": f"{name}.abc123"})
    facts = (name, ["train.py"], f"s3://b/p/checkpoints/{name}/", SMALL_TYPE, 1, "on-demand", 60, False, at, at)
    training_name = training_job_name(cluster.id.name, name, "abc123")
    return PastTrainingJob(training_name, *facts, billed_seconds=60, result=result, owner=owner)


def store(cluster, records):
    items = [
        {
            "pk": {"S": each.partition},
            "sk": {"S": f"{each.kind}/{each.name}"},
            "format": {"N": "1"},
            "body": {"S": codec.encode(each)},
        }
        for each in records
    ]
    for start in range(0, len(items), BATCH):
        puts = [{"PutRequest": {"Item": item}} for item in items[start : start + BATCH]]
        cluster.aws.dynamodb.batch_write_item(RequestItems={cluster.table.name: puts})


@pytest.fixture
def cluster(aws, monkeypatch):
    compute = [pool("main", SMALL_TYPE, start=False)]
    deploy_assembly(aws, variant(name=(name := unique_name()), compute=compute), without_schedule)
    monkeypatch.setattr("gpuyard.aws.clients.Aws", lambda region: aws)
    return open_cluster(aws, name, Clock(), print)


def jobs(cluster, *options):
    return CliRunner().invoke(build_app("jobs"), ["jobs", cluster.id.name, *options], catch_exceptions=False).stdout


@pytest.mark.parametrize("number", [300, pytest.param(10_000, marks=pytest.mark.full)])
def test_a_long_history_is_read_in_full_only_where_all_of_it_is_asked_for(cluster, number):
    past = [past_job(cluster, each) for each in range(number)]
    # The first release has left the older half, without entries in the index.
    store(cluster, past[: number // 2])
    names = [f"{each % 7}-job_{each}" for each in range(number)]

    def shown(table):
        return [line.split()[0] for line in table.splitlines() if "succeeded" in line]

    assert shown(jobs(cluster)) == [job.name for job in past[: number // 2][-RECENT_JOBS:]]
    store(cluster, [record for job in past[number // 2 :] for record in with_entry(job, job.submitted_at)])
    read = []
    cluster.aws.dynamodb.meta.events.register("after-call", lambda parsed, **_: read.append(parsed.get("Count", 1)))

    table = jobs(cluster)
    assert (shown(table), "--json lists all" in table) == ([job.name for job in past[-RECENT_JOBS:]], True)
    for index in (0, 1, number - 1):
        assert wanted_job(cluster, names[index]).id == wanted_job(cluster, past[index].name).id == past[index].name
    assert wanted_job(cluster, None).id == past[-1].name
    assert sum(read) < 150

    with pytest.raises(InputError, match="Did you mean 1-job_1"):
        wanted_job(cluster, "1-jobb_1")
    assert [job["name"] for job in json.loads(jobs(cluster, "--json"))["jobs"]] == names
    half = {"jobs": number // 2, "cost_usd": number // 2, "is_lower_bound": False}
    assert json.loads(jobs(cluster, "--by", "owner", "--json")) == {
        "owners": [{"owner": "ana", **half}, {"owner": "ben", **half}],
        "idle": {"cost_usd": 0, "is_lower_bound": False},
        "total_usd": number,
    }
