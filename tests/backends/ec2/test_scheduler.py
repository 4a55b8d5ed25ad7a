"""What the passes do for a job. The simulation's nodes run none, so its progress is what each test says."""

from dataclasses import replace

import pytest

from gpuyard.state.job_records import Cancel, Job, PoolTopology, Progress, Result
from gpuyard.state.records import PoolState
from gpuyard.teardown.policy import Policy
from gpuyard.util.errors import OperationError
from tests.support.jobs import job_record
from tests.support.simulation import DAMAGED, MONDAY, World


def cluster(spec=(), truth=(), **limits):
    world = World(Policy("demo", **{"idle_after": 1800, "start_timeout": 1800, "checkpoint_grace": 600, **limits}))
    pool = world.add_pool(**dict(truth))
    world.put(job_record(pool.settings.nodes, **dict(spec)))
    return world, pool


def progress(world, **facts):
    world.progress["bytes.abc123"] = Progress("bytes.abc123", **facts)


def result(world):
    return world.record(Job, "main").result


def told(world):
    return [text.splitlines()[0] for _, text in world.published if text.startswith("The job")]


def minutes_up(world, pool, minutes):
    """Returns the minutes at which the pool was woken."""
    wakes = []
    for _ in range(minutes):
        before = pool.desired
        assert world.minutes(1).errors == []
        wakes += [round((world.time - MONDAY) / 60)] * (pool.desired > before)
    return wakes


def test_the_nodes_are_told_their_places_and_the_result_is_kept_and_sent_once():
    world, _ = cluster(truth={"working": True})
    world.minutes(2)
    assert world.record(PoolTopology, "main").paths == {"i-1": ["top", "switch-1"], "i-2": ["top", "switch-0"]}
    progress(world, result=Result("failed", "rank 1 crashed", world.time))
    world.minutes(5)
    assert (result(world).outcome, told(world)) == ("failed", ["The job bytes has failed: rank 1 crashed."])
    assert "--name bytes" in world.published[0][1]


def test_a_pool_that_lacks_capacity_is_woken_less_and_less_often_and_then_no_more():
    world, pool = cluster(truth={"capacity": 1}, release_after=3600)
    wakes = minutes_up(world, pool, 4 * 1440)
    assert wakes[:7] == [40, 90, 160, 270, 460, 730, 1000]
    assert (len(wakes), result(world).outcome) == (16, "stopped")
    assert "no capacity" in result(world).reason
    assert world.stacks == {}


def test_a_waiting_job_holds_up_a_release_and_a_new_attempt_resets_the_back_off():
    world, pool = cluster(truth={"capacity": 1}, release_after=300)
    assert minutes_up(world, pool, 200) == [40, 90, 160]
    with pytest.raises(OperationError, match="gpuyard cancel demo bytes"):
        world.ask("release")
    progress(world, attempt=2)
    assert (minutes_up(world, pool, 1), set(world.stacks)) == ([201], {"compute"})


def test_a_pool_that_goes_idle_while_it_is_short_is_still_woken():
    world, pool = cluster(idle_after=300)
    world.minutes(3)
    pool.capacity, pool.nodes = 1, pool.nodes[:1]
    assert (len(minutes_up(world, pool, 20)), result(world)) == (1, None)


@pytest.mark.parametrize("limits", [{"monthly_cap_usd": 100}, {"max_uptime": 1800}, {}], ids=["cap", "uptime", "hand"])
def test_after_any_other_park_a_job_is_stopped_and_resumes_only_manually(limits):
    world, pool = cluster(truth={"working": True}, **limits)
    world.minutes(5)
    limits or world.ask("park", ["main"])
    assert (minutes_up(world, pool, 300), pool.desired, result(world).outcome) == ([], 0, "stopped")
    assert told(world)[0].startswith("The job bytes was stopped: the pool was parked")


def test_nothing_is_woken_at_the_cap_or_after_a_manual_park():
    world, pool = cluster(truth={"capacity": 1}, monthly_cap_usd=1000)
    world.minutes(35)
    world.policy = replace(world.policy, monthly_cap_usd=10)
    assert (minutes_up(world, pool, 60), result(world)) == ([], None)
    world.ask("park", ["main"])
    world.policy = replace(world.policy, monthly_cap_usd=None)
    assert (minutes_up(world, pool, 60), result(world).outcome) == ([], "stopped")


def test_a_failed_node_is_replaced_and_one_that_is_only_silent_is_not_while_the_job_runs():
    world, pool = cluster(truth={"working": True, "nodes": 3})
    progress(world, phase="running")
    world.minutes(3)
    pool.nodes[1].broken = pool.nodes[2].silent = True
    world.minutes(30)
    assert (world.replaced, told(world)) == (["i-2"], ["The job bytes gets another node in place of i-2."])
    progress(world, phase="waiting")
    world.minutes(5)
    assert world.replaced == ["i-2", "i-3"]


def test_a_broken_image_is_given_up_after_three_nodes():
    world, pool = cluster(truth={"boots_broken": True, "nodes": 1})
    assert (minutes_up(world, pool, 600), len(world.replaced), pool.desired) == ([], 3, 0)
    assert result(world).reason == "4 nodes failed within a day, so no more are replaced. i-4: found 7 of 8 GPUs"


def test_nodes_that_launch_and_never_report_are_not_woken_again_and_again():
    world, pool = cluster(truth={"boot_seconds": 10**9})
    assert (len(minutes_up(world, pool, 1440)), result(world).outcome) == (3, "failed")


@pytest.mark.parametrize("held", [False, True])
def test_park_after_the_job_happens_once_and_not_under_a_hold(held):
    world, pool = cluster({"park": True}, idle_after=None)
    world.ask("hold", ["main"], 600 * held)
    world.minutes(3)
    progress(world, result=Result("succeeded", "done", world.time))
    pool.parked_manually = True
    world.minutes(30)
    assert (pool.desired, world.record(PoolState, "main").cause) == ((2, None) if held else (0, "job"))
    world.ask("up", {"main": 2})
    world.minutes(30)
    assert (pool.desired, len(world.published)) == (2, 1)


def test_a_hang_a_fallback_and_a_failing_upload_are_each_sent_once():
    world, _ = cluster(truth={"working": True})
    progress(world, phase="running", stalled_since=5, over_tcp=True, saving_problem="i-1: denied")
    world.minutes(10)
    assert [text.split()[3] for text in told(world)] == ["runs", "may", "has"]


def test_a_cancel_that_no_node_carries_out_ends_the_job_all_the_same():
    world, _ = cluster(truth={"working": True})
    progress(world, phase="running")
    world.put(replace(world.record(Job, "main"), cancel=Cancel(world.time, 600)))
    world.minutes(39)
    assert result(world) is None
    world.minutes(1)
    assert (result(world).outcome, told(world)) == ("cancelled", [])


def test_a_pool_is_not_shrunk_under_its_job():
    with pytest.raises(OperationError, match="needs 2 nodes"):
        cluster()[0].ask("up", {"main": 1})


def test_a_job_ends_with_its_pool():
    world, _ = cluster()
    world.stacks["compute"] = "DELETE_IN_PROGRESS"
    world.minutes(2)
    assert result(world).reason == "its pool was deleted"


def test_a_damaged_job_does_not_keep_an_idle_pool_up():
    world, pool = cluster()
    world.stored["job/main"] = DAMAGED
    assert "job of main" in world.minutes(40).errors[0]
    assert pool.desired == 0


def test_a_hang_with_idle_gpus_is_left_to_the_stall_timeout_first():
    world, pool = cluster({"stall_timeout": 3600})
    progress(world, phase="running")
    world.minutes(85)
    assert pool.desired == 2
    world.minutes(10)
    assert (pool.desired, result(world).outcome) == (0, "stopped")


def test_a_jobs_end_is_not_told_again_after_a_release():
    world, _ = cluster(truth={"working": True})
    progress(world, result=Result("succeeded", "done", world.time))
    world.minutes(2)
    world.ask("release", at_once=True)
    world.minutes(30)
    assert world.stacks == {}
    world.add_compute()
    world.minutes(3)
    assert told(world) == ["The job bytes has succeeded: done."]
