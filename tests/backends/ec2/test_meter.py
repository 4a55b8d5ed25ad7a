"""The cost of each job and of idle time, on a simulated cluster."""

import pytest

from gpuyard.backends.ec2.meter import Meter, job_cost
from gpuyard.state.job_records import Job, PastJob
from gpuyard.state.records import Spend
from tests.support.simulation import DAMAGED
from tests.support.simulation.sharing import cluster, command, minutes, run


def costs(world):
    meter, last = world.record(Meter, "main"), world.cloud.job_snapshot(world.record(Job, "main"))
    return [*(job.cost_usd for job in world.past(PastJob)), job_cost(meter, last, world.time)], meter


def test_the_jobs_and_idle_time_add_up_to_what_the_nodes_have_cost():
    world, _ = cluster()
    run(world, 5)
    run(world, 9, nodes=1)
    run(world, 3, nodes=2)
    minutes(world, 40)
    jobs, meter = costs(world)
    # A node costs a dollar a minute. The first job also pays for the boot, and gets a minute's work out of that.
    assert jobs == pytest.approx([4 * 5, 1 * 9, 2 * 3])
    assert meter.idle_usd == pytest.approx(3 * 9 + 2 * 3 + 4 * 11)
    assert sum(jobs) + meter.idle_usd == pytest.approx(world.spent) == world.record(Spend).usd


def test_a_job_that_follows_at_once_pays_nothing_of_the_last_ones_time_nor_of_idle_time():
    world, _ = cluster()
    run(world, 2)
    minutes(world, 8)
    world.tick(30)
    run(world, 2)
    minutes(world, 4)
    jobs, meter = costs(world)
    assert (jobs, meter.idle_usd) == (pytest.approx([8, 8]), pytest.approx(4 * 5.5 + 4 * 2))


def test_a_job_is_counted_from_its_submission_even_on_nodes_that_no_pass_has_seen():
    world, _ = cluster()
    command(world, "up", {"main": 4})
    world.tick()
    run(world, 5)
    world.tick(30)
    assert costs(world)[0] == pytest.approx([2])


def test_an_unknown_price_gives_an_unknown_cost():
    world, _ = cluster(node_usd=None)
    run(world, 2)
    minutes(world, 8)
    jobs, meter = costs(world)
    assert (jobs, meter.idle_is_lower_bound) == ([None], True)


def test_a_damaged_meter_leaves_the_cost_unknown_and_not_too_low():
    world, _ = cluster()
    run(world, 20)
    minutes(world, 8)
    world.stored["meter/main"] = DAMAGED
    minutes(world, 2)
    jobs, meter = costs(world)
    assert (jobs, meter.idle_is_lower_bound) == ([None], True)


def test_after_an_outage_the_smaller_number_of_nodes_is_counted():
    world, pool = cluster()
    run(world, 2)
    minutes(world, 4)
    before = world.record(Meter, "main").idle_usd
    pool.desired = 1
    world.tick(3600)
    world.run_pass()
    assert world.record(Meter, "main").idle_usd - before == pytest.approx(60)
