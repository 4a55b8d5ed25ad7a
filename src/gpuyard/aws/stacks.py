"""A cluster's CloudFormation stacks, as they are now."""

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
        """A first deploy was rolled back, or never carried out."""
        return self.status in ("ROLLBACK_COMPLETE", "REVIEW_IN_PROGRESS")

    @property
    def never_completed(self) -> bool:
        """Its creation has ended without success, or has not begun. Some of its resources may exist."""
        return self.empty or self.status in ("CREATE_FAILED", "ROLLBACK_FAILED")

    @property
    def was_complete(self) -> bool:
        """Its creation has succeeded, and its deletion has not begun."""
        return self.status.startswith(("CREATE_COMPLETE", "UPDATE", "IMPORT"))


@dataclass(frozen=True)
class Resource:
    logical_id: str
    type: str
    physical_id: str
    status: str


def find_stack(aws: Aws, cluster: str, kind: StackKind) -> Stack | None:
    name = Names(cluster).stack(kind)
    try:
        found = aws.cloudformation.describe_stacks(StackName=name)["Stacks"][0]
    except ClientError as error:
        if "does not exist" in error_message(error):
            return None
        raise
    status = found["StackStatus"]
    # A stack gets its tags only when its first change set is carried out, so it can also be deleted without any.
    may_lack_tags = status in ("REVIEW_IN_PROGRESS", "DELETE_IN_PROGRESS")
    if {"Key": CLUSTER_TAG, "Value": cluster} not in found.get("Tags", []) and not may_lack_tags:
        raise OperationError(
            f"The stack {name} lacks the tag {CLUSTER_TAG}={cluster}, so it is not this cluster's and gpuyard "
            "leaves it alone. Give the cluster another name."
        )
    outputs = {output["OutputKey"]: output["OutputValue"] for output in found.get("Outputs", [])}
    return Stack(found["StackId"], name, status, outputs, "RoleARN" in found)


def find_stacks(aws: Aws, cluster: str) -> dict[StackKind, Stack]:
    return {kind: stack for kind in STACK_KINDS if (stack := find_stack(aws, cluster, kind))}


def resources_of(aws: Aws, stack: Stack) -> list[Resource]:
    pages = aws.cloudformation.get_paginator("list_stack_resources").paginate(StackName=stack.id)
    return [
        Resource(
            each["LogicalResourceId"], each["ResourceType"], each.get("PhysicalResourceId", ""), each["ResourceStatus"]
        )
        for each in pages.search("StackResourceSummaries[]")
    ]


def request_deletion(aws: Aws, stack: Stack) -> None:
    """Leaves out the custom resources that have failed to be deleted before, as they do once their function is broken.

    They hold nothing that bills. Lustre's guard is one of them, so the caller must have made its check: the proof of
    export.
    """
    resources = resources_of(aws, stack) if stack.status == "DELETE_FAILED" else []
    orphans = [
        each.logical_id for each in resources if each.type.startswith("Custom::") and each.status == "DELETE_FAILED"
    ]
    retained: dict[str, Any] = {"RetainResources": orphans} if orphans else {}
    aws.cloudformation.delete_stack(StackName=stack.id, **retained)


def template_of(aws: Aws, stack: Stack) -> dict[str, Any]:
    body = aws.cloudformation.get_template(StackName=stack.id)["TemplateBody"]
    return dict(json.loads(body) if isinstance(body, str) else body)


def failure_reason(aws: Aws, stack: Stack) -> str:
    """The first failure of the stack's latest operation; the later ones only follow from it."""
    reason = stack.status
    events = aws.cloudformation.get_paginator("describe_stack_events").paginate(StackName=stack.id)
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
