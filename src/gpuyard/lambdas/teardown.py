"""The teardown Lambda, which runs a pass each minute. CloudFormation also calls it, to protect the state table."""

from __future__ import annotations

import functools
import logging
import os
import time

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws
from gpuyard.backends.schedulers import SCHEDULERS
from gpuyard.lambdas.custom_resource import Event, answer
from gpuyard.state.records import CLUSTER, TeardownHeartbeat
from gpuyard.state.table import StateTable
from gpuyard.state.table_protection import set_protection
from gpuyard.teardown.clients import ClusterClients
from gpuyard.teardown.policy import POLICY_VARIABLE, Policy
from gpuyard.teardown.scheduled import scheduled_pass
from gpuyard.util import codec
from gpuyard.util.clock import Clock
from gpuyard.util.errors import OperationError


@functools.cache
def _clients(cluster: str) -> ClusterClients:
    """Returns the cluster's clients. They are cached, because creating them takes longer than a pass does."""
    logging.basicConfig()
    logging.getLogger("gpuyard").setLevel(logging.DEBUG)
    return ClusterClients.of(Aws(), cluster)


def handler(event: Event | None, context: object) -> None:
    policy = codec.decode(Policy, os.environ[POLICY_VARIABLE])
    clients = _clients(policy.cluster)
    if event and "RequestType" in event:
        _protect_table(event, clients.table)
        return
    outcome = scheduled_pass(clients, SCHEDULERS, policy, Clock.from_environment(), Clock())
    for pool, decision in outcome.decisions.items():
        print(f"{pool}: {decision.action}: {decision.reason}")
    if outcome.release and outcome.release.under_way:
        print(f"release: {outcome.release.phase}: {outcome.release.waiting_for}")
    if outcome.errors:
        # The pass has done all that it could. Raising now triggers the CloudWatch alarm.
        raise OperationError("; ".join(outcome.errors))


def _protect_table(event: Event, table: StateTable) -> None:
    """Serves the custom resource that protects the table.

    Its creation also proves that the Lambda runs, before anything costly exists.
    """

    def work() -> None:
        if event["RequestType"] != "Delete":
            set_protection(table.aws, table.name, enabled=True)
            table.put(TeardownHeartbeat(CLUSTER, time.time()))
            return
        try:
            set_protection(table.aws, table.name, enabled=False)
        except ClientError:
            # The stack's deletion must succeed anyway. If the table is still protected, `gpuyard destroy` removes that.
            logging.exception("The table's deletion protection could not be removed")

    answer(event, "table-protection", work)
