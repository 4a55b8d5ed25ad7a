"""What the passes do for SageMaker jobs, whose descriptions are what each test says."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from gpuyard.backends.sagemaker.records import TrainingJob
from gpuyard.backends.sagemaker.status import training_job_status
from gpuyard.jobs.status import Bill
from gpuyard.operations.deploy_plan import command_that_ends_sagemaker_job
from gpuyard.profile.unsafe_edits import refusals
from gpuyard.state.job_records import Result
from gpuyard.state.records import Spend
from gpuyard.teardown.policy import Policy
from gpuyard.util.errors import OperationError
from tests.support.profiles import make_profile
from tests.support.simulation import MONDAY, World


def cluster(start=MONDAY, **limits):
    return World(Policy("demo", 1800, 1800, 600, **limits), start)


def moment(world):
    return datetime.fromtimestamp(world.time, UTC)


def record(name="demo-a", purchase="on-demand", at=MONDAY):
    """Returns the record of a job on two instances at $30 an hour, which costs a dollar a minute."""
    return TrainingJob(name, name[5:], ["train.py"], "s3://b/", "ml.p5.48xlarge", 2, purchase, 30, False, at, 0)


def train(world, name="demo-a", purchase="on-demand"):
    world.put(record(name, purchase, world.time))
    world.sagemaker[name] = {
        "TrainingJobStatus": "InProgress",
        "SecondaryStatus": "Training",
        "TrainingStartTime": moment(world),
    }
    return world.sagemaker[name]


def end(world, job, status="Completed", seconds=0, billed=None, **more):
    times = {
        "TrainingTimeInSeconds": seconds,
        "BillableTimeInSeconds": billed or seconds,
        "TrainingEndTime": moment(world),
    }
    job.update({"TrainingJobStatus": status, "SecondaryStatus": status} | times | more)


def spent(world):
    return round(world.record(Spend).usd, 2)


def status(world, name="demo-a"):
    return training_job_status(world.record(TrainingJob, name))


def test_time_counts_while_it_is_billed_and_what_spot_saved_comes_back_at_the_end():
    world = cluster()
    job = train(world, purchase="spot")
    world.minutes(60)
    assert (spent(world), world.record(Spend).hourly_usd) == (60, 60)
    job["SecondaryStatus"] = "Interrupted"
    world.minutes(60)
    assert (spent(world), status(world).state) == (60, "waiting")
    end(world, job, seconds=3600, billed=900)
    world.minutes(60)
    assert (spent(world), status(world).bill) == (15, Bill(900, 0, 15, False, 75, 45))
    assert [text.splitlines()[2] for _, text in world.published] == ["Cost: it has cost $15.00 on SageMaker"]


def test_a_job_that_no_pass_saw_running_is_counted_once_whichever_call_a_pass_dies_at():
    for fatal_call in range(1, 14):
        world = cluster()
        end(world, train(world), seconds=600)
        world.after_call = lambda name, world=world, at=fatal_call: world.calls == at and world.crash()
        world.minutes(4)
        assert spent(world) == 10


def test_a_saving_on_last_months_hours_does_not_free_this_months_cap():
    world = cluster(start=datetime(2027, 1, 31, 14, tzinfo=UTC).timestamp())
    pool, job = world.add_pool(working=True), train(world, purchase="spot")
    world.minutes(660)
    end(world, job, seconds=39600, billed=3600)
    world.minutes(1)
    # The pool's 61 minutes of February, and an eleventh of the job's 60.
    assert (pool.desired, spent(world)) == (2, pytest.approx(122 + 60 / 11, abs=0.2))


def test_the_cap_stops_this_clusters_jobs_and_warm_pools_but_no_prepaid_or_foreign_one():
    world = cluster(monthly_cap_usd=90)
    jobs = [train(world), train(world, "demo-warm"), train(world, "demo-plan", "training-plan")]
    foreign = world.sagemaker["demo-2-a"] = dict(jobs[0])
    end(world, jobs[1], WarmPoolStatus={"Status": "Available"})
    world.minutes(29)
    assert jobs[0]["TrainingJobStatus"] == "InProgress"
    world.minutes(1)
    assert [job["TrainingJobStatus"] for job in (jobs[0], jobs[2], foreign)] == ["Stopping", "InProgress", "InProgress"]
    assert jobs[1]["WarmPoolStatus"] == {"Status": "Terminated"}
    end(world, jobs[0], "Stopped", 1800)
    world.minutes(1)
    assert (status(world).state, status(world).reason) == ("stopped", "the monthly cap of $90 is reached")


def test_a_dry_run_stops_nothing():
    job = train(world := cluster(monthly_cap_usd=5, dry_run=True))
    world.minutes(30)
    assert job["TrainingJobStatus"] == "InProgress"


def test_asking_after_one_name_describes_no_other_job():
    world = cluster()
    for number in range(30):
        train(world, f"demo-{number}")
    end(world, world.sagemaker["demo-8"])
    world.put(replace(record("demo-warm"), result=Result("succeeded", "", world.time), is_warm=True))
    calls = []
    world.before_call = calls.append
    places = [{job.name: job.place for job in world.workload(job_name=name).jobs} for name in ("7", "8", "new", "warm")]
    assert places == [{"7": "SageMaker"}, {}, {}, {}]
    assert [call for call in calls if call != "control"] == ["describe_training_job"] * 2


def test_lustre_is_not_released_under_a_job_and_is_after_it():
    world = cluster(release_after=600)
    world.add_lustre()
    job = train(world)
    world.minutes(120)
    with pytest.raises(OperationError, match="gpuyard cancel demo a "):
        world.ask("release")
    end(world, job)
    world.minutes(9)
    assert set(world.stacks) == {"compute", "lustre"}
    world.minutes(9)
    assert world.stacks == {}


@pytest.mark.parametrize(
    ("reason", "exit_status", "said"),
    [
        (
            "AlgorithmError: rank 9 on algo-2 ended with status 7\nTraceback\nboom, exit code: 1",
            7,
            "rank 9 on algo-2 ended with status 7",
        ),
        ("CapacityError: Unable to provision", 1, "CapacityError: Unable to provision"),
    ],
)
def test_a_failure_raises_one_alert(reason, exit_status, said):
    world = cluster()
    end(world, train(world), "Failed", FailureReason=reason)
    world.minutes(5)
    assert [text.splitlines()[0] for _, text in world.published] == [f"The job a has failed: {said}."]
    assert status(world).exit_status == exit_status
    assert exit_status == 1 or status(world).failure.last_lines == ["Traceback", "boom"]


def test_a_job_that_was_recorded_and_never_created_does_not_stay_for_ever():
    world = cluster()
    world.put(record())
    world.minutes(4)
    assert status(world).state == "waiting"
    world.minutes(1)
    assert status(world).reason == "SageMaker never created it"


def test_a_deploy_does_not_take_the_role_or_the_bucket_from_under_a_job():
    deployed = {"base": make_profile(sagemaker={"instance_type": "ml.p5.48xlarge", "nodes": 1})}
    edited = make_profile(storage__checkpoints__prefix="other")
    assert refusals(edited, deployed, []) == []
    train(world := cluster())
    found = refusals(edited, deployed, [], command_that_ends_sagemaker_job("demo", world.workload()))
    assert {(each.field, each.first) for each in found} == {
        ("sagemaker", "gpuyard cancel demo a"),
        ("storage.checkpoints.prefix", "gpuyard cancel demo a"),
    }


def test_a_spot_job_is_stopped_when_its_waits_add_up_to_max_wait():
    world = cluster()
    job = train(world, purchase="spot")
    world.put(replace(world.record(TrainingJob, "demo-a"), max_wait=1800))
    for step, minutes in (("Starting", 20), ("Training", 100), ("Interrupted", 10)):
        job["SecondaryStatus"] = step
        world.minutes(minutes)
        assert job["TrainingJobStatus"] == "InProgress"
    world.minutes(1)
    assert (job["TrainingJobStatus"], status(world).reason) == ("Stopping", "max_wait is reached")
