"""Tests how `status` tells a pool's job from those in its queue, and what it shows of a node's GPUs."""

from dataclasses import replace

import pytest

from gpuyard.jobs.client import JobList
from gpuyard.operations import status
from gpuyard.operations.status_report import GpuStatus
from gpuyard.state.records import NodeReport
from gpuyard.state.table import StateTable
from tests.released.release import golden
from tests.released.reports import answering, state_table
from tests.support.statuses import job

EXAMPLE = golden("example_cluster")
ENDED = "2027-01-15T07:00:00Z"
RUNNING = job("running", pool="train")
AWAITING_NODES = job("awaiting-nodes", pool="train", state="waiting")
DONE = job("done", pool="train", state="succeeded", ended_at=ENDED)
CANCELLED = job("cancelled", pool="train", state="cancelled", ended_at=ENDED)
FIRST, SECOND = (job(f"queued-{place}", pool="train", state="waiting", place=place) for place in (1, 2))
ELSEWHERE = job("elsewhere", pool="another", state="waiting", place=1)


@pytest.mark.parametrize(
    ("listed", "its_job", "queue"),
    [
        ([RUNNING, SECOND, FIRST, CANCELLED, ELSEWHERE], RUNNING, [FIRST, SECOND]),
        ([AWAITING_NODES, FIRST], AWAITING_NODES, [FIRST]),
        ([DONE, FIRST], DONE, [FIRST]),
        ([FIRST], None, [FIRST]),
    ],
)
def test_a_queued_job_is_never_taken_for_the_pools_job(aws, monkeypatch, listed, its_job, queue):
    monkeypatch.setattr(status, "list_jobs", lambda *arguments, **options: JobList(listed, []))
    monkeypatch.setattr(status, "part_problems", lambda *arguments: [])
    with state_table(aws, EXAMPLE), answering(EXAMPLE["answers"]):
        report = status.cluster_status(aws, EXAMPLE["name"], EXAMPLE["now"])
    (pool,) = (pool for pool in report.pools if pool.name == "train")
    assert (pool.job and pool.job.id, pool.queue) == (its_job and its_job.id, queue)


def test_a_node_has_the_gpus_of_its_report_and_none_with_an_old_agent(aws, monkeypatch):
    monkeypatch.setattr(status, "part_problems", lambda *arguments: [])

    def first_node():
        return status.cluster_status(aws, EXAMPLE["name"], EXAMPLE["now"]).pools[0].instances[0]

    with state_table(aws, EXAMPLE) as name, answering(EXAMPLE["answers"]):
        old, table = first_node(), StateTable(aws, name)
        table.put(replace(table.get(NodeReport, old.id), gpu_percent=[97, 3], gpu_memory_mib=[70000, None]))
        assert (old.gpus, first_node().gpus) == ([], [GpuStatus(97, 70000), GpuStatus(3, None)])
