"""Deletion protection for the state table, for as long as the cluster has its teardown Lambda.

The table's own template does not set it, because then neither a rollback nor `cdk destroy` could delete the base stack.
"""

from __future__ import annotations

import logging
import time

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws, error_code
from gpuyard.lambdas.custom_resource import Event, answer
from gpuyard.state.records import CLUSTER, TeardownHeartbeat
from gpuyard.state.table import StateTable

# A new role's permissions take some seconds to apply, and DynamoDB allows one change of this setting in 15 seconds.
_PASSING_ERRORS = ("AccessDeniedException", "ThrottlingException", "ResourceInUseException", "LimitExceededException")
_ATTEMPTS, _PAUSE_SECONDS = 7, 4


def set_protection(aws: Aws, table: str, *, enabled: bool, attempts: int = _ATTEMPTS) -> None:
    for attempt in range(1, attempts + 1):
        try:
            if aws.dynamodb.describe_table(TableName=table)["Table"].get("DeletionProtectionEnabled", False) != enabled:
                aws.dynamodb.update_table(TableName=table, DeletionProtectionEnabled=enabled)
            return
        except ClientError as error:
            if error_code(error) not in _PASSING_ERRORS or attempt == attempts:
                raise
            time.sleep(_PAUSE_SECONDS)


def handle(event: Event, table: StateTable) -> None:
    """Serves the custom resource. Its creation also proves that the Lambda runs, before anything costly exists."""

    def work() -> None:
        if event["RequestType"] != "Delete":
            set_protection(table.aws, table.name, enabled=True)
            table.put(TeardownHeartbeat(CLUSTER, time.time()))
            return
        try:
            set_protection(table.aws, table.name, enabled=False)
        except ClientError:
            # This stack must be able to go even so. If the table is still protected, `gpuyard destroy` lifts that.
            logging.exception("The table's deletion protection could not be lifted")

    answer(event, "table-protection", work)
