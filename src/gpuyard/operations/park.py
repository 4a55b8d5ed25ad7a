"""Takes pools to zero nodes through Auto Scaling alone, for when the state table or the stacks cannot be used."""

from __future__ import annotations

from botocore.exceptions import ClientError

from gpuyard.aws import groups
from gpuyard.aws.clients import Aws
from gpuyard.aws.errors import describe_problem
from gpuyard.util.errors import OperationError


def chosen_groups(aws: Aws, cluster: str, only: str | None) -> list[groups.Group]:
    return [group for group in groups.find_groups(aws, cluster) if only in (None, group.pool)]


def park_groups(aws: Aws, chosen: list[groups.Group]) -> None:
    """A pass that runs later follows the groups' sizes, as it does after any change in the console."""
    failures = []
    for group in chosen:
        try:
            groups.resize(aws, group, 0)
            groups.unprotect(aws, group)
        except ClientError as error:
            failures.append(f"{group.pool} is not parked: {describe_problem(error)}")
    if failures:
        raise OperationError("\n".join(failures))
