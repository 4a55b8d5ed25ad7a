"""The pass that the teardown Lambda runs each minute, and what it does when that pass keeps failing."""

from __future__ import annotations

import contextlib

from gpuyard.state.lease import lease
from gpuyard.state.records import CLUSTER, TeardownHeartbeat
from gpuyard.teardown.alerts import REPEAT_AFTER, Alerts
from gpuyard.teardown.cloud import Cloud
from gpuyard.teardown.policy import Policy
from gpuyard.teardown.reconciler import Outcome, Reconciler
from gpuyard.util.clock import Clock
from gpuyard.util.durations import MINUTE

# A person's command holds the lease for a second or two.
_LEASE_TIMEOUT_SECONDS = 15


def scheduled_pass(
    cloud: Cloud, policy: Policy, clock: Clock, system_clock: Clock, timeout: float = _LEASE_TIMEOUT_SECONDS
) -> Outcome:
    started_at = clock.now()
    try:
        with lease(cloud.table, timeout, system_clock) as held:
            outcome = Reconciler(cloud, policy, clock, held).run()
        cloud.table.put(TeardownHeartbeat(CLUSTER, system_clock.now()))
    except Exception as error:
        _remind(cloud, policy, started_at, str(error))
        raise
    if outcome.errors:
        _remind(cloud, policy, started_at, "; ".join(outcome.errors))
    return outcome


def _remind(cloud: Cloud, policy: Policy, now: float, problem: str) -> None:
    """The alarm on errors fires only once. This goes by the time of day, since the table may be what is failing."""
    if now % REPEAT_AFTER < MINUTE:
        alert = Alerts(policy, cloud.region, now).of_failing_pass(problem)
        # The pass's own error is the one to report.
        with contextlib.suppress(Exception):
            cloud.publish(alert.what, alert.text)
