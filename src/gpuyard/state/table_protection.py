"""Deletion protection for the state table, for as long as the cluster has its teardown Lambda.

The table's own template does not set it, because then neither a rollback nor `cdk destroy` could delete the base stack.
"""

from __future__ import annotations

import time

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws, error_code

# A new role's permissions take some seconds to apply, and DynamoDB allows one change of this setting in 15 seconds.
_RETRIED_ERRORS = ("AccessDeniedException", "ThrottlingException", "ResourceInUseException", "LimitExceededException")
_ATTEMPTS, _PAUSE_SECONDS = 7, 4


def set_protection(aws: Aws, table: str, *, enabled: bool, attempts: int = _ATTEMPTS) -> None:
    """Switches the table's deletion protection on or off, and retries temporary errors."""
    for attempt in range(1, attempts + 1):
        try:
            if aws.dynamodb.describe_table(TableName=table)["Table"].get("DeletionProtectionEnabled", False) != enabled:
                aws.dynamodb.update_table(TableName=table, DeletionProtectionEnabled=enabled)
            return
        except ClientError as error:
            if error_code(error) not in _RETRIED_ERRORS or attempt == attempts:
                raise
            time.sleep(_PAUSE_SECONDS)
