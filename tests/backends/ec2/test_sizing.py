"""How jobs with and without `--nodes` size their pool, on a simulated cluster."""

from dataclasses import replace

import pytest

from gpuyard.backends.ec2.sizing import unused_nodes_warning
from gpuyard.state.job_records import Job
from tests.support.simulation.sharing import cluster, command, minutes, outcomes, run


def test_a_job_with_nodes_starts_only_those_and_the_next_gets_the_whole_pool_again():
    world, pool = cluster()
    run(world, 3, nodes=1)
    whole = run(world, 3)
    minutes(world, 2)
    assert (pool.desired, whole.nodes) == (1, 4)
    minutes(world, 9)
    assert (pool.desired, outcomes(world)) == (4, ["succeeded"] * 2)
    assert (run(world, 3, nodes=2).nodes, pool.desired) == (2, 4)


def test_a_size_that_up_has_given_stays_the_pools_size():
    world, pool = cluster()
    run(world, 1, nodes=1)
    minutes(world, 4)
    command(world, "up", {"main": 2})
    assert (run(world, 1, nodes=1).nodes, run(world, 1).nodes, pool.desired) == (1, 2, 2)


def test_more_nodes_than_the_pool_has_are_refused_and_so_is_a_pool_too_small_for_its_queue():
    world, pool = cluster()
    assert "has 4 nodes, and the job asks for 5" in command(world, "run", "main", 3, False, {"nodes": 5}).outcome
    assert pool.desired == 0
    run(world, 3, nodes=1)
    run(world, 3, nodes=4)
    assert "job-3 needs 4 nodes" in command(world, "up", {"main": 2}).outcome


def test_a_queued_job_without_nodes_gets_the_pool_as_it_is_at_its_turn_but_no_more_than_it_was_shown():
    world, pool = cluster()
    command(world, "up", {"main": 5})
    run(world, 30)
    run(world, 1)
    command(world, "park", ["main"])
    assert command(world, "up", {"main": 3}).outcome == "done"
    run(world, 1)
    minutes(world, 1)
    assert world.record(Job, "main").nodes == 3
    command(world, "up", {"main": 4})
    minutes(world, 4)
    assert (world.queues.turns, world.record(Job, "main").nodes, pool.desired) == (2, 3, 4)


def test_a_job_after_one_with_nodes_gets_the_size_of_todays_profile():
    world, pool = cluster()
    run(world, 1, nodes=1)
    minutes(world, 4)
    world.put(settings := replace(pool.settings, nodes=2))
    pool.settings = settings
    assert run(world, 1).nodes == 2


def test_the_nodes_that_a_smaller_job_leaves_over_go_when_they_are_idle_and_come_back_for_the_next():
    world, pool = cluster()
    run(world, 2)
    run(world, 40, nodes=1)
    run(world, 2)
    minutes(world, 3)
    busy, silent = pool.nodes[1:3]
    silent.silent = True
    for _ in range(15):
        busy.worked_at = world.time
        minutes(world, 1)
    assert (world.removed, pool.desired) == (["i-4"], 3)
    silent.silent = False
    minutes(world, 11)
    assert pool.desired == 1
    minutes(world, 20)
    assert (outcomes(world), world.record(Job, "main").nodes) == (["succeeded"] * 3, 4)


@pytest.mark.parametrize("limits", [{"idle_after": None}, {"dry_run": True}, {}], ids=["never", "dry run", "held"])
def test_unused_nodes_stay_when_an_idle_pool_would(limits):
    world, pool = cluster(**limits)
    command(world, "up", {"main": 4})
    run(world, 60, nodes=1)
    limits or command(world, "hold", ["main"], 3600)
    minutes(world, 50)
    assert pool.desired == 4


def test_nodes_that_up_adds_under_an_ordinary_job_stay():
    world, pool = cluster()
    run(world, 60)
    command(world, "up", {"main": 6})
    minutes(world, 50)
    assert pool.desired == 6


@pytest.mark.parametrize("by_up", [True, False], ids=["up", "console"])
def test_a_node_that_is_added_under_a_smaller_job_stays_for_idle_after_from_the_end_of_its_boot(by_up):
    world, pool = cluster(start_timeout=3600)
    run(world, 90, nodes=1)
    minutes(world, 15)
    pool.boot_seconds = 20 * 60
    if by_up:
        command(world, "up", {"main": 2})
    else:
        world.size(pool, 2)
    minutes(world, 29)
    assert pool.desired == 2
    minutes(world, 4)
    assert pool.desired == 1


def test_an_unused_node_that_has_failed_is_not_terminated_twice_in_one_pass():
    world, pool = cluster()
    command(world, "up", {"main": 2})
    run(world, 60, nodes=1)
    command(world, "hold", ["main"], 20 * 60)
    minutes(world, 19)
    failed, report_of, removals = pool.nodes[1], world.report_of, []
    world.report_of = lambda pool, node: replace(report_of(pool, node), status="failed" if node is failed else "ready")
    world.cloud.clients.groups.remove_node = removals.append
    minutes(world, 2)
    assert [*world.replaced, *removals] == [failed.id]


def test_a_spot_pool_with_on_demand_nodes_keeps_its_unused_nodes():
    world, pool = cluster()
    world.put(settings := replace(pool.settings, purchase="spot", on_demand_nodes=1))
    pool.settings = settings
    command(world, "up", {"main": 4})
    run(world, 60, nodes=1)
    minutes(world, 30)
    assert pool.desired == 4


@pytest.mark.parametrize(
    ("limits", "on_demand_nodes", "words"),
    [
        ({}, 0, "are terminated once they have been idle for 10m"),
        ({"idle_after": None}, 0, "keep billing, because idle_after is never"),
        ({"dry_run": True}, 0, "keep billing, because teardown.dry_run is on"),
        ({}, 1, "keep billing, because the pool has on_demand_nodes"),
    ],
)
def test_run_says_what_becomes_of_unused_nodes(limits, on_demand_nodes, words):
    assert unused_nodes_warning(cluster(**limits)[0].policy, on_demand_nodes).endswith(words)
