from types import SimpleNamespace

import pytest

from gpuyard.jobs.submission import cap_warning
from gpuyard.state.records import CLUSTER, Spend
from gpuyard.teardown.policy import Policy
from gpuyard.util.clock import from_iso_time


@pytest.mark.parametrize(
    ("now", "hourly_usd", "warning"),
    [
        ("2026-12-15T12:00:00Z", 10, "in about 8h"),
        ("2026-12-31T20:00:00Z", 10, "in about 14h"),
        ("2026-12-31T20:00:00Z", 1, None),
    ],
)
def test_the_cap_is_foreseen_also_across_the_end_of_a_month(now, hourly_usd, warning):
    spend = Spend(CLUSTER, "2026-12", 20, 0, from_iso_time(now))
    cluster = SimpleNamespace(
        clock=SimpleNamespace(now=lambda: spend.at),
        policy=Policy("demo", idle_after=None, start_timeout=None, checkpoint_grace=0, monthly_cap_usd=100),
        table=SimpleNamespace(get_if_readable=lambda kind, name: spend),
    )
    assert [warning in each for each in cap_warning(cluster, hourly_usd)] == ([True] if warning else [])
