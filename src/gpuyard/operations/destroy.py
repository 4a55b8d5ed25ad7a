"""Deletes a cluster's stacks, dependants first."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws
from gpuyard.aws.stacks import find_stack
from gpuyard.cluster.handle import ClusterHandle, holds_a_cluster
from gpuyard.cluster.stack_deletion import delete_stack, settled_stack
from gpuyard.state.table_protection import set_protection
from gpuyard.util.clock import Clock
from gpuyard.util.names import Names


def destroy_cluster(
    aws: Aws,
    cluster: str,
    clock: Clock,
    say: Callable[[str], None],
    *,
    waive: bool = False,
    export_again: bool = False,
    at_once: bool = False,
) -> None:
    with contextlib.ExitStack() as exclusive:
        # A base stack that is still being created may hold a cluster, and a deploy, by the time it could be deleted.
        if holds_a_cluster(settled_stack(aws, cluster, "base", clock, say)):
            operator = ClusterHandle(aws, cluster, clock, say)
            operator.restore_state()
            exclusive.enter_context(operator.exclusive("destroy"))
            if any(find_stack(aws, cluster, kind) for kind in ("compute", "lustre", "sagemaker")):
                operator.release(waive=waive, export_again=export_again, at_once=at_once)
        # Only now, so that nothing costly is ever up without its guard.
        for kind in ("sagemaker", "teardown"):
            delete_stack(aws, cluster, kind, clock, say)
        if find_stack(aws, cluster, "base"):
            # The teardown stack lifts it as it goes, unless its Lambda was broken. If this fails, the deletion says so.
            with contextlib.suppress(ClientError):
                set_protection(aws, Names(cluster).table, enabled=False, attempts=1)
        # The record that keeps others waiting goes with the table. From then on the stack's status keeps them away.
        delete_stack(aws, cluster, "base", clock, say, once_requested=exclusive.close)
