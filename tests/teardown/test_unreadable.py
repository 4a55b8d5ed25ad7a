"""A pool with an unreadable node: when it is stopped, what keeps it up, and which alerts are sent."""

import datetime
import itertools

import pytest

from gpuyard.aws import metrics
from gpuyard.aws.instances import Instances
from gpuyard.state.records import PoolState
from gpuyard.teardown.policy import Policy, WarmHours
from gpuyard.util.errors import OperationError
from tests.support.accounts import answer_with
from tests.support.jobs import job_record
from tests.support.simulation import DAMAGED, MONDAY, World

HOUR = 3600


def with_unreadable_node(fault="silent", purchase="on-demand", **limits):
    """Returns a world and its pool, whose first node cannot be read from the sixth minute on."""
    world = World(Policy("demo", **{"idle_after": 1800, "start_timeout": 1800, "checkpoint_grace": 600, **limits}))
    pool = world.add_pool(nodes=3, purchase=purchase)
    world.minutes(5)
    vars(pool.nodes[0]).update({fault: True, "stays_unreadable": True})
    return world, pool


def hours(world, count):
    for _ in range(count * 12):
        world.tick(300)
        world.run_pass()


def told(world, words):
    return [round((at - MONDAY) / 60) for at, text in world.published if words in text]


@pytest.mark.parametrize("fault", ["silent", "sensor_down"])
def test_it_is_warned_and_then_stopped_with_grace_once_ec2_shows_it_idle(fault):
    world, _ = with_unreadable_node(fault)
    world.minutes(200)
    # EC2 has published two hours of a node's metrics 130 minutes after its start.
    assert told(world, "will be parked") == [130]
    assert told(world, "save your work now: unreadable for 2h 14m, and idle by EC2's metrics: i-1") == [140]
    assert [round((at - MONDAY) / 60) for at, _, _ in world.parks] == [150]


def keep_by(reason, world, pool):
    match reason:
        case "work on the unreadable node":
            pool.working = True
        case "a gap in the metrics":
            pool.nodes[0].has_metrics = False
        case "metrics that cannot be read":
            world.before_call = refuse_metrics
        case "a job":
            world.put(job_record(3))
        case "a job's record that cannot be read":
            world.stored["job/main"] = DAMAGED
        case "a hold":
            world.ask("hold", ["main"], 100 * HOUR)


def refuse_metrics(name):
    if name == "loads":
        raise OperationError("access denied")


@pytest.mark.parametrize(
    ("reason", "settings"),
    [
        ("work on the unreadable node", {}),
        ("a gap in the metrics", {}),
        ("metrics that cannot be read", {}),
        ("a job", {"fault": "sensor_down"}),
        ("a job's record that cannot be read", {}),
        ("a hold", {}),
        ("keep_warm", {"keep_warm": WarmHours([0, 1], 0, 1440, "UTC")}),
        ("idle_after: never", {"idle_after": None}),
        ("unknown_after: never", {"unknown_after": None}),
        ("a reservation", {"purchase": "reservation"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_in_any_doubt_it_is_kept_and_the_alert_is_repeated(reason, settings):
    world, pool = with_unreadable_node(**settings)
    keep_by(reason, world, pool)
    hours(world, 22)
    times = told(world, "is kept, and may be idle")
    assert (world.parks, [later - earlier for earlier, later in itertools.pairwise(times)]) == ([], [360] * 3)


def test_work_on_another_node_keeps_it():
    world, pool = with_unreadable_node()
    pool.nodes.reverse()
    pool.working = True
    hours(world, 8)
    assert (world.parks, world.record(PoolState, "main").decision.rule) == ([], 4)


def test_a_hold_calls_the_stop_off():
    world, pool = with_unreadable_node()
    while not world.record(PoolState, "main").stop:
        world.minutes(1)
    world.ask("hold", ["main"], HOUR)
    world.minutes(55)
    assert pool.desired == 3
    world.minutes(40)
    assert pool.desired == 0


@pytest.mark.parametrize("settings", [{"idle_after": None}, {"dry_run": True}, {"purchase": "reservation"}])
def test_an_idle_pool_that_is_kept_on_purpose_is_mentioned_every_day(settings):
    world, pool = with_unreadable_node(**settings)
    pool.nodes[0].silent = False
    hours(world, 3 * 24 + 2)
    assert len([at for at in told(world, "The pool main") if at > 120]) == 3


def test_a_pass_that_cannot_even_begin_says_so_every_six_hours():
    def refuse(name):
        if name == "control":
            raise OperationError("the table has been deleted")

    world, _ = with_unreadable_node()
    world.before_call = refuse
    world.minutes(13 * 60)
    assert told(world, "Teardown is failing: the table has been deleted") == [360, 720]


def series(cpu_percent=0.1, bytes_each_way=1e6, missing=(), status="Complete"):
    times = [datetime.datetime.fromtimestamp(at, datetime.UTC) for at in (0, 300, 600) if at not in missing]
    values = ([0.1] * (len(times) - 1) + [cpu_percent], [bytes_each_way] * len(times), [bytes_each_way] * len(times))
    results = [
        {"Id": f"q{n}", "Timestamps": times, "Values": each, "StatusCode": status} for n, each in enumerate(values)
    ]
    return {"MetricDataResults": results}


@pytest.mark.parametrize(
    ("answer", "doubt"),
    [
        (series(), None),
        # A p5 has 192 vCPUs, so half a core is 0.26 percent.
        (series(cpu_percent=0.25), None),
        (series(cpu_percent=0.27), "EC2 shows i-1 using 0.5 cores"),
        (series(bytes_each_way=15e6), None),
        (series(bytes_each_way=16e6), "EC2 shows i-1 moving 0.1 MiB/s"),
        (series(missing=[300]), "EC2's metrics of i-1 have a gap"),
        (series(status="PartialData"), "EC2's metrics of i-1 have a gap"),
        ({"MetricDataResults": []}, "EC2's metrics of i-1 have a gap"),
    ],
)
def test_ec2s_metrics_are_held_to_the_agents_own_thresholds(aws, answer, doubt):
    answer_with(aws.cloudwatch, "GetMetricData", answer)
    periods = metrics.required_periods(900, now=1500)
    loads = Instances(aws).loads("p5.48xlarge", ["i-1"], periods.start, 1500)
    assert metrics.doubt_of_idleness(loads, periods) == doubt
