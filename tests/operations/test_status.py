"""Tests how `status` tells a pool's job from those in its queue."""

import pytest

from gpuyard.jobs.client import JobList
from gpuyard.operations import status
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
