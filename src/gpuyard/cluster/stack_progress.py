"""Follows a run of the CDK CLI through CloudFormation's stack events, so that nothing depends on the CLI's wording."""

from __future__ import annotations

import graphlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from botocore.exceptions import BotoCoreError, ClientError

from gpuyard.aws.clients import Aws, error_message
from gpuyard.cluster.assembly import count_resources, stacks_in

if TYPE_CHECKING:
    from mypy_boto3_cloudformation.type_defs import StackEventTypeDef

# A stack is `deployed` if the CLI has succeeded, but the stack's events could not be read.
Phase = Literal[
    "waiting", "creating", "updating", "rolling back", "created", "updated", "unchanged", "deployed", "failed"
]

_BEGINNINGS: dict[str, Phase] = {"CREATE_IN_PROGRESS": "creating", "UPDATE_IN_PROGRESS": "updating"}
_AFTER_SUCCESS: dict[Phase, Phase] = {"creating": "created", "updating": "updated", "waiting": "unchanged"}
# These are the reasons of the resources that CloudFormation gives up because another one has failed.
_CANCELLED = ("Resource creation cancelled", "Resource update cancelled")


@dataclass
class StackProgress:
    """How far one stack has come in this run of the CDK CLI."""

    name: str
    resources: int
    phase: Phase = "waiting"
    # These are CloudFormation's times of the first and the latest event.
    began_at: float = 0
    latest_at: float = 0
    # The logical ids of the resources that have been created, updated or deleted.
    done: set[str] = field(default_factory=set)
    # The type of each resource that is being worked on, by its logical id.
    working: dict[str, str] = field(default_factory=dict)
    # Why each resource has failed, by its logical id. The first is the cause, and the others may only follow from it.
    failures: dict[str, str] = field(default_factory=dict)
    # Why the rollback has failed too. The stack then takes no deploy until someone has recovered it.
    rollback_failure: str | None = None

    @property
    def is_active(self) -> bool:
        return self.phase in ("creating", "updating", "rolling back")

    @property
    def has_ended(self) -> bool:
        return self.phase != "waiting" and not self.is_active

    def add(self, event: StackEventTypeDef) -> None:
        """Takes the stack's next event into account."""
        status, reason = event.get("ResourceStatus", ""), event.get("ResourceStatusReason", "")
        is_stack = event.get("PhysicalResourceId") == event["StackId"]
        if self.phase == "waiting" and is_stack and status in _BEGINNINGS:
            self.phase, self.began_at = _BEGINNINGS[status], event["Timestamp"].timestamp()
        # Earlier events come from a change set, or from the CLI's deletion of a stack that was rolled back.
        if not self.is_active:
            return
        self.latest_at = event["Timestamp"].timestamp()
        if is_stack:
            self._enter(status, reason)
        else:
            self._add_resource(event.get("LogicalResourceId", ""), event.get("ResourceType", ""), status, reason)

    def _enter(self, status: str, reason: str) -> None:
        if status in ("CREATE_COMPLETE", "UPDATE_COMPLETE"):
            self.phase = _AFTER_SUCCESS.get(self.phase, "deployed")
        elif "ROLLBACK" in status or status.endswith("_FAILED") or status.startswith("DELETE"):
            self.phase = "rolling back" if status.endswith("_IN_PROGRESS") else "failed"
            # An export that is missing or in use fails no resource, and only the stack's own event names it.
            if reason and not self.failures:
                self.failures[self.name] = reason
            if status.endswith("ROLLBACK_FAILED"):
                self.rollback_failure = reason or status

    def _add_resource(self, logical_id: str, kind: str, status: str, reason: str) -> None:
        self.working.pop(logical_id, None)
        if status.endswith("_IN_PROGRESS"):
            self.working[logical_id] = kind
        elif status.endswith("_FAILED"):
            if not reason.startswith(_CANCELLED):
                self.failures.setdefault(logical_id, f"{logical_id} ({kind}): {reason or status}")
        elif self.phase != "rolling back":
            self.done.add(logical_id)
            # While it cleans up after an update, CloudFormation retries a deletion that has failed.
            if status == "DELETE_COMPLETE" and self.phase == "updating":
                self.failures.pop(logical_id, None)


class ProgressDisplay(Protocol):
    """What shows the stacks' progress to the user."""

    def showing(self) -> AbstractContextManager[Callable[[Sequence[StackProgress]], None]]:
        """Lasts for one run of the CDK CLI, and yields the function that is given all stacks after each poll."""


class DeployWatcher:
    """The progress of some of an assembly's stacks, or of all. Create it before the CDK CLI starts.

    The deploy does not depend on it, so a call that fails is only repeated at the next poll.
    """

    def __init__(self, aws: Aws, assembly: Path, chosen: Collection[str] = ()) -> None:
        self._aws, self._dependencies = aws, stacks_in(assembly)
        names = graphlib.TopologicalSorter(self._dependencies).static_order()
        self._stacks = {
            name: StackProgress(name, count_resources(assembly, name)) for name in names if name in chosen or not chosen
        }
        # The id of each stack's latest event. A stack whose earlier events could not be read is not followed.
        self._seen: dict[str, str | None] = {}
        self._unreadable: set[str] = set()
        for name in self._stacks:
            try:
                self._seen[name] = next((event["EventId"] for event in self._events(name)), None)
            except (BotoCoreError, ClientError):
                self._unreadable.add(name)

    def poll(self) -> list[StackProgress]:
        """Reads the new events, and returns the stacks in the order of their dependencies."""
        # The CLI deploys one stack at a time, so the others have no news while one is active.
        active = [stack for stack in self._stacks.values() if stack.is_active]
        for stack in active:
            self._read(stack)
        if not any(stack.is_active for stack in active):
            self._read_all()
        return list(self._stacks.values())

    def finish(self, *, succeeded: bool) -> list[StackProgress]:
        """Returns the stacks as the CLI has left them."""
        self._read_all()
        for stack in self._stacks.values() if succeeded else ():
            self._end(stack)
        return list(self._stacks.values())

    def _read_all(self) -> None:
        # A stack is read before its dependencies. If it has begun, all of their events must exist by then.
        passed: set[str] = set()
        for stack in reversed(self._stacks.values()):
            self._read(stack)
            if stack.name in passed:
                self._end(stack)
            if stack.phase != "waiting":
                passed.update(self._dependencies[stack.name])

    def _end(self, stack: StackProgress) -> None:
        """Ends a stack that the CLI is known to have deployed. If it has had no event, it needed no change."""
        if not stack.has_ended:
            stack.phase = "deployed" if stack.name in self._unreadable else _AFTER_SUCCESS.get(stack.phase, "deployed")

    def _read(self, stack: StackProgress) -> None:
        name = stack.name
        if stack.has_ended or name not in self._seen:
            return
        try:
            new = list(itertools.takewhile(lambda event: event["EventId"] != self._seen[name], self._events(name)))
        except (BotoCoreError, ClientError):
            self._unreadable.add(name)
            return
        self._unreadable.discard(name)
        for event in reversed(new):
            stack.add(event)
            self._seen[name] = event["EventId"]

    def _events(self, name: str) -> Iterator[StackEventTypeDef]:
        """Yields a stack's events, the latest first, and none if there is no such stack."""
        try:
            for page in self._aws.cloudformation.get_paginator("describe_stack_events").paginate(StackName=name):
                yield from page["StackEvents"]
        except ClientError as error:
            if "does not exist" not in error_message(error):
                raise
