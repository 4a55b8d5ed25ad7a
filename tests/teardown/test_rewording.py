"""Teardown goes by fields, so that any message can be reworded. The first release's alert keys are still read."""

from dataclasses import replace

import pytest

from gpuyard.state.records import CLUSTER, Release, SentAlerts
from gpuyard.teardown.pass_log import PassLog
from gpuyard.teardown.policy import Policy
from gpuyard.teardown.proof import UnavailableAssociation
from tests.support.simulation import DAMAGED, MONDAY, World

# As the first release stores a problem, and the key that its Lambda derives from that.
STORED_PROBLEM = "FSx has logged export failures: Failed to export file"
STORED_KEY = "release/problem/FSx has logged export failures:"


def cluster(*, working, **file_system):
    world = World(Policy("demo", idle_after=300, start_timeout=600, checkpoint_grace=60))
    world.add_pool(working=working)
    world.add_lustre(**file_system)
    world.minutes(15)
    world.published.clear()
    return world


def alerts_after(world, release):
    """How many alerts the next passes send, once this is the record of the last release."""
    world.put(release)
    world.published.clear()
    world.minutes(3)
    return len(world.published)


def blocked(world, problem, kind=""):
    return Release(CLUSTER, "blocked", world.time, world.time, problem=problem, problem_kind=kind)


@pytest.mark.parametrize(
    ("lifecycle", "misleading_words", "phase"),
    [("UPDATING", "it is broken", "draining"), ("MISCONFIGURED", "it is updating", "blocked")],
)
def test_a_release_waits_for_an_association_by_its_state(lifecycle, misleading_words, phase, monkeypatch):
    monkeypatch.setattr(UnavailableAssociation, "__str__", lambda self: misleading_words)
    world = cluster(working=False)
    world.file_system.lifecycle = lifecycle
    world.ask("release")
    world.minutes(8)
    assert world.record(Release).phase == phase


@pytest.mark.parametrize(
    ("lifecycle", "misleading_words", "keys"),
    [
        ("UPDATING", "it is broken", []),
        ("MISCONFIGURED", "it is updating", ["link/the link of /fsx/checkpoints to S3 is misconfigured"]),
    ],
)
def test_an_association_raises_an_alert_by_its_state_under_the_released_key(
    lifecycle, misleading_words, keys, monkeypatch
):
    monkeypatch.setattr(UnavailableAssociation, "__str__", lambda self: misleading_words)
    world = cluster(working=True)
    world.file_system.lifecycle = lifecycle
    world.minutes(3)
    assert len(world.published) == len(keys)
    assert (world.record(SentAlerts) or SentAlerts(CLUSTER)).keys == keys


def test_a_release_problem_is_news_by_its_kind_and_not_by_its_words():
    world = cluster(working=False)
    first = blocked(world, "one way to put it, at some length", "writers")
    assert alerts_after(world, first) == 1
    assert alerts_after(world, reworded := replace(first, problem="quite other words for the same thing")) == 0
    assert alerts_after(world, replace(reworded, problem_kind="export-queue")) == 1


@pytest.mark.parametrize("sent_at", [{}, {STORED_KEY: MONDAY}])
def test_a_problem_that_older_code_has_reported_is_not_reported_again(sent_at):
    world = cluster(working=False)
    world.put(replace(earlier := world.record(SentAlerts), keys=[*earlier.keys, STORED_KEY], sent_at=sent_at))
    assert alerts_after(world, blocked(world, STORED_PROBLEM)) == 0


def test_the_first_release_finds_its_own_key_for_a_problem_that_was_reported_here():
    world = cluster(working=False)
    assert alerts_after(world, blocked(world, STORED_PROBLEM, "export-failures")) == 1
    assert STORED_KEY in world.record(SentAlerts).keys


@pytest.mark.parametrize(
    ("record", "key"),
    [
        ("pool/main", "damage/the pool main"),
        ("pool-settings/main", "damage/the pool main"),
        ("job/main", "damage/the job of main"),
        ("training-job/demo-a", "damage/the SageMaker job demo-a"),
        ("spend/cluster", "damage/the month's spend"),
        ("release/cluster", "damage/the release"),
    ],
)
def test_a_damaged_record_is_reported_under_the_released_key_whatever_it_is_called(record, key, monkeypatch):
    add_error = PassLog.add_error
    monkeypatch.setattr(PassLog, "add_error", lambda log, subject, *rest: add_error(log, "other words", *rest))
    world = cluster(working=True)
    world.stored[record] = DAMAGED
    world.minutes(3)
    assert (len(world.published), world.record(SentAlerts).keys) == (1, [key])
