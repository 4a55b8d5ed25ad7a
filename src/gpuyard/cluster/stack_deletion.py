"""Deletes one stack, and waits until it is gone."""

from __future__ import annotations

from collections.abc import Callable

from gpuyard.aws.clients import Aws
from gpuyard.aws.guardduty import remove_guardduty_resources
from gpuyard.aws.stacks import Stack, Stacks
from gpuyard.util.clock import Clock
from gpuyard.util.errors import OperationError
from gpuyard.util.names import StackKind

_MAX_ATTEMPTS = 3
_POLL_SECONDS = 3
_RETRY_SECONDS = 30


def settled_stack(aws: Aws, cluster: str, kind: StackKind, clock: Clock, say: Callable[[str], None]) -> Stack | None:
    """Waits until no operation is in progress on a stack. Returns the stack, or None if it does not exist."""
    if (stack := Stacks(aws, cluster).find(kind)) and stack.busy:
        say(f"Waiting: {stack.name} is {stack.status}")
    while stack and stack.busy:
        clock.sleep(_POLL_SECONDS)
        stack = Stacks(aws, cluster).find(kind)
    return stack


def delete_stack(
    aws: Aws,
    cluster: str,
    kind: StackKind,
    clock: Clock,
    say: Callable[[str], None],
    once_requested: Callable[[], None] = lambda: None,
) -> None:
    """Deletes a stack and waits until it is gone, retrying failures. Calls `once_requested` after each request."""
    first = stack = settled_stack(aws, cluster, kind, clock, say)
    attempts, advice = 0, None
    # A stack with the same name but another id has been deployed since, and must not be deleted.
    while stack and first and stack.id == first.id:
        if not stack.busy:
            if attempts:
                problem = f"{stack.name} could not be deleted: {Stacks(aws, cluster).failure_reason(stack)}"
                if attempts == _MAX_ATTEMPTS:
                    raise OperationError(
                        f"{problem}\nIt may still bill. {advice or 'Fix the cause, and run this again.'}"
                    )
                # Most failures are temporary. For example, a subnet is in use until its last network interface is gone.
                say(f"{problem}; trying again")
                clock.sleep(_RETRY_SECONDS)
            if kind == "base":
                advice = remove_guardduty_resources(aws, stack, clock, say)
            say(f"Deleting {stack.name}")
            Stacks(aws, cluster).request_deletion(stack)
            once_requested()
            attempts += 1
        clock.sleep(_POLL_SECONDS)
        stack = Stacks(aws, cluster).find(kind)
