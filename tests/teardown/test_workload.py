"""What teardown makes of a backend that cannot answer."""

import pytest

from gpuyard.backends.ec2.scheduler import Ec2Scheduler
from gpuyard.backends.sagemaker.records import TrainingJob
from gpuyard.backends.sagemaker.scheduler import SageMakerScheduler
from gpuyard.state.records import Release, Spend
from gpuyard.teardown.policy import Policy
from gpuyard.util.errors import OperationError
from tests.support.simulation import DAMAGED, World


def cluster(**limits):
    return World(Policy("demo", idle_after=300, start_timeout=600, checkpoint_grace=60, **limits))


def silence(scheduler, monkeypatch):
    def observe(self, job_name=None):
        raise OperationError("it does not answer")

    monkeypatch.setattr(scheduler, "observe", observe)


@pytest.mark.parametrize("scheduler", [Ec2Scheduler, SageMakerScheduler])
def test_a_silent_backend_holds_up_a_release_but_not_the_cap(scheduler, monkeypatch):
    silence(scheduler, monkeypatch)
    world = cluster(release_after=300, monthly_cap_usd=10)
    pool = world.add_pool(working=True)
    outcome = world.minutes(60)
    assert (pool.desired, world.record(Release), outcome.errors) == (0, None, ["the jobs: it does not answer"])
    assert (world.workload().is_idle, world.workload().may_use("main")) == (False, scheduler.uses_pools)
    with pytest.raises(OperationError, match="it does not answer"):
        world.ask("release")


def test_pools_start_while_a_backend_without_pools_is_silent(monkeypatch):
    silence(SageMakerScheduler, monkeypatch)
    world = cluster()
    pool = world.add_pool(start=False)
    world.ask("up", {"main": 2})
    assert pool.desired == 2


def test_a_job_is_not_counted_twice_after_its_backend_was_silent(monkeypatch):
    world = cluster()
    job = TrainingJob("demo-a", "a", [], "", "ml.p5.48xlarge", 2, "on-demand", 30, False, world.time, 0)
    world.put(job)
    world.sagemaker["demo-a"] = {
        "TrainingJobStatus": "Completed",
        "SecondaryStatus": "Completed",
        "TrainingTimeInSeconds": 3600,
    }
    world.minutes(2)
    with monkeypatch.context() as patch:
        silence(SageMakerScheduler, patch)
        world.minutes(2)
    world.minutes(2)
    assert world.record(Spend).usd == 60


@pytest.mark.parametrize("key", ["job/main", "training-job/demo-a"])
def test_a_damaged_job_record_holds_up_teardowns_release_but_not_a_persons(key):
    world = cluster(release_after=300)
    world.add_pool(start=False)
    world.stored[key] = DAMAGED
    world.minutes(30)
    assert world.record(Release) is None
    world.ask("release")
    assert world.record(Release).under_way
