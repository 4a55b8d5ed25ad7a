"""The pass that the teardown Lambda runs each minute, and what it does when that pass keeps failing."""

from __future__ import annotations

import contextlib

from gpuyard.state.lease import lease
from gpuyard.state.records import CLUSTER, TeardownHeartbeat
from gpuyard.teardown.alerts import REPEAT_AFTER, Alerts
from gpuyard.teardown.clients import ClusterClients
from gpuyard.teardown.policy import Policy
from gpuyard.teardown.reconciler import Outcome, Reconciler
from gpuyard.teardown.scheduler import SchedulerTypes
from gpuyard.util.clock import Clock
from gpuyard.util.durations import MINUTE

# A user's command holds the lease for a second or two.
_LEASE_TIMEOUT_SECONDS = 15


def scheduled_pass(
    clients: ClusterClients,
    schedulers: SchedulerTypes,
    policy: Policy,
    clock: Clock,
    system_clock: Clock,
    timeout: float = _LEASE_TIMEOUT_SECONDS,
) -> Outcome:
    """Runs one pass under the lease, and records the teardown Lambda's heartbeat."""
    started_at = clock.now()
    try:
        with lease(clients.table, timeout, system_clock) as held:
            outcome = Reconciler(clients, schedulers, policy, clock, held, unattended=True).run()
        clients.table.put(TeardownHeartbeat(CLUSTER, system_clock.now()))
    except Exception as error:
        _remind(clients, policy, started_at, str(error))
        raise
    if outcome.errors:
        _remind(clients, policy, started_at, "; ".join(outcome.errors))
    return outcome


def _remind(clients: ClusterClients, policy: Policy, now: float, problem: str) -> None:
    """Sends an alert every `REPEAT_AFTER` while passes fail, because the CloudWatch alarm fires only once.

    The time of day decides when to send, since the state table may be what is failing.
    """
    if now % REPEAT_AFTER < MINUTE:
        alert = Alerts(policy, clients.id.region, now).of_failing_pass(problem)
        # The pass's own error is the one to report.
        with contextlib.suppress(Exception):
            clients.topic.publish(alert.what, alert.text)
