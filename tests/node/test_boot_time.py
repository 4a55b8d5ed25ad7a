"""The time of a node's boot in its report, from which teardown counts how long an unused node has been idle."""

import pytest


@pytest.mark.full
def test_the_report_says_when_the_boot_ended_also_after_the_agent_has_restarted(node):
    started_at = node.clock.now()
    first = node.boot()
    assert started_at < first.booted_at <= first.at + 1
    assert node.restart().booted_at == first.booted_at
