"""The queue, with the real commands and passes on a simulated cluster."""

import itertools
from dataclasses import replace

import pytest

from gpuyard.backends.ec2.queue import MOST_QUEUED_JOBS, MOST_WAKES_WITHOUT_TURN, Queue, QueuedJob
from gpuyard.state.job_records import Job, PastJob
from gpuyard.state.records import PoolState
from gpuyard.util.errors import OperationError
from tests.support.simulation import DAMAGED
from tests.support.simulation.people import Person
from tests.support.simulation.sharing import alerts, cluster, command, minutes, outcomes, run


def test_jobs_run_in_turn_and_each_end_is_told_once():
    world, pool = cluster()
    jobs = [run(world, 3) for _ in range(3)]
    assert [type(job) for job in jobs] == [Job, QueuedJob, QueuedJob]
    minutes(world, 30)
    assert (world.queues.started, outcomes(world)) == ([job.id for job in jobs], ["succeeded"] * 3)
    assert [len(alerts(world, f"The job {job.spec.name} has succeeded")) for job in jobs] == [1, 1, 1]
    assert (pool.desired, len(world.parks)) == (0, 1)


def test_a_busy_pool_refuses_and_names_the_flag_and_the_owner():
    world, _ = cluster()
    run(world, 3, owner="ana")
    run(world, 3)
    refusal = command(world, "run", "main", 3, False, {}).outcome
    assert "busy with the job job-1 (run by ana), and its queue has 1 job. Add --queue" in refusal


def test_nobody_gets_ahead_of_the_queue_between_two_jobs():
    world, _ = cluster()
    first, second = run(world, 30), run(world, 3)
    command(world, "park", ["main"])
    assert "Add --queue" in command(world, "run", "main", 3, False, {}).outcome
    third = run(world, 3)
    command(world, "up", {"main": 4})
    minutes(world, 15)
    assert world.queues.started == [first.id, second.id, third.id]


def test_the_queue_has_a_limit():
    world, _ = cluster()
    for _ in range(1 + MOST_QUEUED_JOBS):
        run(world, 3)
    assert "which is its limit" in command(world, "run", "main", 3, False, {"may_queue": True}).outcome


def hung_job(world, pool):
    """Starts a job that does no work, so that its pool is parked as idle."""
    job = run(world, 3)
    pool.job_minutes = None
    return job


def test_a_queued_job_wakes_a_pool_that_was_parked_as_idle_with_only_its_own_nodes():
    world, pool = cluster()
    hung_job(world, pool)
    run(world, 5, nodes=1)
    minutes(world, 16)
    assert (len(world.parks), outcomes(world), pool.desired) == (1, ["stopped", None], 1)
    minutes(world, 20)
    assert (outcomes(world), pool.desired) == (["stopped", "succeeded"], 0)


def test_a_manual_park_of_a_pool_that_is_already_parked_as_idle_also_holds_the_queue():
    world, pool = cluster()
    hung_job(world, pool)
    run(world, 5)
    while pool.desired:
        minutes(world, 1)
    world.ask("park", ["main"])
    minutes(world, 30)
    assert (pool.desired, world.queues.turns) == (0, 0)


@pytest.mark.parametrize("limits", [{"monthly_cap_usd": 30}, {"max_uptime": 600}, {}], ids=["cap", "uptime", "manual"])
def test_after_a_limit_or_a_manual_park_the_queue_waits_for_up_and_holds_up_the_release(limits):
    world, pool = cluster(**limits)
    run(world, 600)
    run(world, 3, owner="ben")
    minutes(world, 5)
    limits or command(world, "park", ["main"])
    minutes(world, 20)
    world.policy = replace(world.policy, monthly_cap_usd=None)
    minutes(world, 1500)
    assert (pool.desired, world.queues.turns, set(world.stacks)) == (0, 0, {"compute"})
    assert len(alerts(world, "has 1 job of ben in its queue, which waits for a person")) == 2
    with pytest.raises(OperationError, match=r"job-2 \(run by ben\) has not ended"):
        world.ask("release")
    command(world, "up", {"main": 4})
    minutes(world, 70)
    assert (outcomes(world), world.stacks) == (["stopped", "succeeded"], {})


def test_a_pool_that_was_parked_as_idle_is_not_woken_at_the_cap():
    world, pool = cluster()
    hung_job(world, pool)
    run(world, 5)
    while pool.desired:
        minutes(world, 1)
    world.policy = replace(world.policy, monthly_cap_usd=10)
    minutes(world, 30)
    assert (pool.desired, len(alerts(world, "waits for a person: the monthly cap is reached"))) == (0, 1)


def test_a_release_names_every_job_in_the_order_in_which_to_cancel_them():
    world, _ = cluster()
    run(world, 9, owner="ana")
    run(world, 9, owner="ben")
    lines = command(world, "release").outcome.splitlines()
    assert lines[1:] == [
        "  gpuyard cancel demo job-2 --region us-east-1  # ben",
        "  gpuyard cancel demo job-1 --region us-east-1  # ana",
    ]


def test_a_cancelled_job_leaves_the_queue_and_the_others_move_up():
    world, _ = cluster()
    first, second, third = (run(world, 3) for _ in range(3))
    command(world, "cancel", second.id)
    assert world.record(Queue, "main").place_of(third.id) == 1
    minutes(world, 12)
    assert (world.queues.started, outcomes(world)) == ([first.id, third.id], ["succeeded", "cancelled", "succeeded"])


def test_a_cancel_that_has_slept_does_not_end_a_job_in_the_history_while_it_runs():
    for call in itertools.count(1):
        world, _ = cluster()
        run(world, 1)
        second, chosen = run(world, 30), world.calls + call

        def sleep(name, world=world, chosen=chosen):
            if world.calls == chosen and isinstance(world.actor, Person) and Person.can_be_suspended_after(name):
                world.actor.suspend(5)

        world.after_call = sleep
        command(world, "cancel", second.id)
        if world.calls < chosen:
            break
        minutes(world, 2)
    assert call > 5


def test_park_after_a_job_yields_to_the_queue():
    world, pool = cluster(idle_after=None)
    run(world, 2, park=True)
    run(world, 2, park=True)
    minutes(world, 15)
    assert (outcomes(world), len(world.parks), pool.desired) == (["succeeded"] * 2, 1, 0)


def test_a_pool_whose_nodes_all_fail_does_not_fail_its_whole_queue():
    world, pool = cluster(nodes=1)
    pool.boots_broken = True
    for _ in range(3):
        run(world, 2)
    minutes(world, 120)
    assert (outcomes(world), world.queues.turns, pool.desired) == (["failed"], 0, 0)
    assert len(alerts(world, "waits for a person: the last job has failed because the pool's nodes did")) == 1
    pool.boots_broken = False
    command(world, "up", {"main": 1})
    minutes(world, 10)
    assert outcomes(world) == ["failed", "succeeded", "succeeded"]


def test_a_park_does_not_stop_a_job_that_was_said_to_wait():
    world, pool = cluster()
    first = run(world, 2)
    run(world, 30)
    minutes(world, 5)
    assert "job-2 has got the pool main meanwhile" in command(world, "park", ["main"], [first.id]).outcome
    run(world, 30)
    assert command(world, "park", ["main"], [world.record(Job, "main").id]).outcome == "done"
    assert (pool.desired, len(world.record(Queue, "main").entries)) == (0, 1)


def test_a_queue_ends_with_its_pool():
    world, pool = cluster()
    run(world, 9)
    run(world, 9)
    world.delete_group(pool)
    world.minutes(2)
    assert [job.result.reason for job in world.past(PastJob)] == ["its pool was deleted"]
    assert world.workload().is_idle
    assert len(alerts(world, "was deleted, so these jobs never ran: job-2.")) == 1


def test_a_damaged_job_does_not_hold_up_those_behind_it():
    world, _ = cluster()
    first, second, third = (run(world, 2) for _ in range(3))
    world.history[f"queued-job/{second.id}"] = DAMAGED
    world.queues.waiting["main"].pop(0)
    errors = [error for _ in range(12) for error in world.minutes(1).errors]
    assert (world.queues.started, len(errors), second.id in errors[0]) == ([first.id, third.id], 1, True)
    assert world.history[f"queued-job/{second.id}"] is DAMAGED


@pytest.mark.parametrize("verb", ["run", "up"])
def test_a_damaged_queue_holds_up_the_release_and_is_put_together_by_the_next_command(verb):
    world, _ = cluster()
    jobs = [run(world, 2)]
    for _ in range(2):
        world.minutes(1)
        jobs.append(run(world, 2))
    world.stored["awaiting-pool/main"] = DAMAGED
    assert "the queue of main" in world.minutes(90).errors[0]
    assert set(world.stacks) == {"compute"}
    if verb == "run":
        jobs.append(run(world, 2))
    else:
        command(world, "up", {"main": 4})
    minutes(world, 15)
    assert world.queues.started == [job.id for job in jobs]


def test_a_pool_is_not_woken_for_ever_for_a_job_that_cannot_be_started():
    world, pool = cluster()
    hung_job(world, pool)
    run(world, 2)

    def deny(name):
        if name == "transact":
            raise OperationError("access denied")

    world.before_call = deny
    world.minutes(300)
    assert (len(world.parks), pool.desired) == (1 + MOST_WAKES_WITHOUT_TURN, 0)
    assert len(alerts(world, "an error kept the next job from starting")) == 1


@pytest.mark.parametrize("hook", ["before_call", "after_call"])
def test_a_pass_that_dies_at_any_call_loses_no_job_and_no_alert(hook):
    for call in itertools.count(1):
        world, pool = cluster()
        hung_job(world, pool)
        jobs = [run(world, 1, nodes=1), run(world, 1)]
        world.minutes(11)
        chosen = world.calls + call
        setattr(world, hook, lambda name, world=world, chosen=chosen: world.calls == chosen and world.crash())
        world.minutes(7)
        if world.calls < chosen:
            break
        world.troubled_at = world.time
        minutes(world, 6)
        assert (world.queues.started[1:], outcomes(world)[1:]) == ([job.id for job in jobs], ["succeeded"] * 2)
        assert all(alerts(world, f"The job {job.spec.name} has succeeded") for job in jobs)
        assert world.record(PoolState, "main").mode == "up"
    assert call > 80
