"""The function that runs each minute. CloudFormation also calls it, to protect the state table."""

from __future__ import annotations

import functools
import logging
import os

from gpuyard.aws.clients import Aws
from gpuyard.lambdas.custom_resource import Event
from gpuyard.state import table_protection
from gpuyard.teardown.cloud import Cloud
from gpuyard.teardown.policy import POLICY_VARIABLE, Policy
from gpuyard.teardown.scheduled import scheduled_pass
from gpuyard.util import codec
from gpuyard.util.clock import Clock
from gpuyard.util.errors import OperationError


@functools.cache
def _cloud(cluster: str) -> Cloud:
    """Kept between invocations, since making the clients takes longer than a pass does."""
    logging.basicConfig()
    logging.getLogger("gpuyard").setLevel(logging.DEBUG)
    return Cloud(Aws(), cluster, unattended=True)


def handler(event: Event | None, context: object) -> None:
    policy = codec.decode(Policy, os.environ[POLICY_VARIABLE])
    cloud = _cloud(policy.cluster)
    if event and "RequestType" in event:
        table_protection.handle(event, cloud.table)
        return
    outcome = scheduled_pass(cloud, policy, Clock.from_environment(), Clock())
    for pool, decision in outcome.decisions.items():
        print(f"{pool}: {decision.action}: {decision.reason}")
    if outcome.release and outcome.release.under_way:
        print(f"release: {outcome.release.phase}: {outcome.release.waiting_for}")
    if outcome.errors:
        # Everything else has been handled. Failing now is what reaches the alarm.
        raise OperationError("; ".join(outcome.errors))
