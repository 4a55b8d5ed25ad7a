"""Reads and deletes a cluster's CloudFormation stacks."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws, error_message
from gpuyard.util.errors import OperationError
from gpuyard.util.names import CLUSTER_TAG, STACK_KINDS, Names, StackKind


@dataclass(frozen=True)
class Stack:
    """A CloudFormation stack, as it was read."""

    id: str
    name: str
    status: str
    outputs: dict[str, str]
    has_service_role: bool

    @property
    def failed(self) -> bool:
        return self.status.endswith("_FAILED") or self.status == "ROLLBACK_COMPLETE"

    @property
    def busy(self) -> bool:
        return self.status.endswith("_IN_PROGRESS") and self.status != "REVIEW_IN_PROGRESS"

    @property
    def empty(self) -> bool:
        """Whether the stack has no resources, because its first deploy was rolled back or never executed."""
        return self.status in ("ROLLBACK_COMPLETE", "REVIEW_IN_PROGRESS")

    @property
    def never_completed(self) -> bool:
        """Whether the stack's creation has failed or has not begun. Some of its resources may exist."""
        return self.empty or self.status in ("CREATE_FAILED", "ROLLBACK_FAILED")

    @property
    def was_complete(self) -> bool:
        """Whether the stack's creation has succeeded, and its deletion has not begun."""
        return self.status.startswith(("CREATE_COMPLETE", "UPDATE", "IMPORT"))


@dataclass(frozen=True)
class Resource:
    """One resource of a stack."""

    logical_id: str
    type: str
    physical_id: str
    status: str


def resources_of(aws: Aws, stack: Stack) -> list[Resource]:
    pages = aws.cloudformation.get_paginator("list_stack_resources").paginate(StackName=stack.id)
    return [
        Resource(
            each["LogicalResourceId"], each["ResourceType"], each.get("PhysicalResourceId", ""), each["ResourceStatus"]
        )
        for each in pages.search("StackResourceSummaries[]")
    ]


def template_of(aws: Aws, stack: Stack) -> dict[str, Any]:
    body = aws.cloudformation.get_template(StackName=stack.id)["TemplateBody"]
    return dict(json.loads(body) if isinstance(body, str) else body)


@dataclass(frozen=True)
class Stacks:
    """The client of one cluster's CloudFormation stacks."""

    aws: Aws
    cluster: str

    def find(self, kind: StackKind) -> Stack | None:
        """Returns the stack, or None if it does not exist. Raises an error if it lacks the cluster's tag."""
        name = Names(self.cluster).stack(kind)
        try:
            found = self.aws.cloudformation.describe_stacks(StackName=name)["Stacks"][0]
        except ClientError as error:
            if "does not exist" in error_message(error):
                return None
            raise
        status = found["StackStatus"]
        # A stack gets its tags only when its first change set is carried out, so it can also be deleted without any.
        may_lack_tags = status in ("REVIEW_IN_PROGRESS", "DELETE_IN_PROGRESS")
        if {"Key": CLUSTER_TAG, "Value": self.cluster} not in found.get("Tags", []) and not may_lack_tags:
            raise OperationError(
                f"The stack {name} lacks the tag {CLUSTER_TAG}={self.cluster}, so it is not this cluster's and "
                "gpuyard leaves it alone. Give the cluster another name."
            )
        outputs = {output["OutputKey"]: output["OutputValue"] for output in found.get("Outputs", [])}
        return Stack(found["StackId"], name, status, outputs, "RoleARN" in found)

    def find_all(self) -> dict[StackKind, Stack]:
        return {kind: stack for kind in STACK_KINDS if (stack := self.find(kind))}

    def failure_reason(self, stack: Stack) -> str:
        """Returns the first failure of the stack's latest operation. The later failures only follow from it."""
        reason = stack.status
        events = self.aws.cloudformation.get_paginator("describe_stack_events").paginate(StackName=stack.id)
        for event in (event for page in events for event in page["StackEvents"]):
            status, is_stack = event.get("ResourceStatus", ""), event.get("PhysicalResourceId") == stack.id
            if is_stack and status in ("CREATE_IN_PROGRESS", "UPDATE_IN_PROGRESS", "DELETE_IN_PROGRESS"):
                break
            if status.endswith("_FAILED"):
                reason = f"{event.get('LogicalResourceId')}: {event.get('ResourceStatusReason', status)}"
            elif is_stack:
                # An export that is missing or in use fails no resource, and only the stack's own event names it.
                reason = event.get("ResourceStatusReason") or reason
        return reason

    def request_deletion(self, stack: Stack) -> None:
        """Starts a stack's deletion, without the custom resources whose deletion has failed before.

        Those fail once their Lambda is broken, and hold nothing that bills. The Lustre deletion guard is one of them,
        so the caller must have made the guard's check itself: the proof of export.
        """
        resources = resources_of(self.aws, stack) if stack.status == "DELETE_FAILED" else []
        orphans = [
            each.logical_id for each in resources if each.type.startswith("Custom::") and each.status == "DELETE_FAILED"
        ]
        retained: dict[str, Any] = {"RetainResources": orphans} if orphans else {}
        self.aws.cloudformation.delete_stack(StackName=stack.id, **retained)

    def request_deletion_by_service_role(self, stack: Stack) -> None:
        """Starts a deletion for the teardown Lambda, whose own role may delete none of the stack's resources."""
        if not stack.has_service_role:
            raise OperationError(f"{stack.name} has no service role to delete it with; run `gpuyard release`")
        self.aws.cloudformation.delete_stack(StackName=stack.id)
