"""The commands that lead out of a damaged state, in the words that every command uses for them."""

from __future__ import annotations

from collections.abc import Mapping

from gpuyard.aws.stacks import Stack
from gpuyard.teardown.cloud import Cloud
from gpuyard.util.names import StackKind

_DEPLOY = "`gpuyard deploy PROFILE`"


def command_text(cloud: Cloud, verb: str, *more: str) -> str:
    return f"`{' '.join(('gpuyard', verb, cloud.cluster, '--region', cloud.region, *more))}`"


def _cloudformation_text(cloud: Cloud, verb: str, kind: StackKind) -> str:
    return f"`aws cloudformation {verb} --region {cloud.region} --stack-name {cloud.names.stack(kind)}`"


def building_text(cloud: Cloud, kind: StackKind) -> str:
    """The command that creates a stack which is missing or empty."""
    return _DEPLOY if kind in ("base", "sagemaker") else f"{command_text(cloud, 'up')} or {_DEPLOY}"


def rebuilding_text(cloud: Cloud, kind: StackKind) -> str:
    """The commands that delete a stack safely and create it again."""
    release, delete = command_text(cloud, "release"), _cloudformation_text(cloud, "delete-stack", kind)
    deleting = {
        "base": f"{command_text(cloud, 'destroy')}, which keeps the checkpoint bucket,",
        "teardown": f"{release}, {delete},",
        "lustre": release,
        "compute": release,
        "sagemaker": f"{delete} once no job runs on SageMaker,",
    }
    return f"{deleting[kind]} and then {building_text(cloud, kind)}"


def is_replaceable(kind: StackKind, stacks: Mapping[StackKind, Stack]) -> bool:
    """Whether a stack has failed, and a command may simply delete it and create it again."""
    status = stacks[kind].status
    if kind not in ("teardown", "sagemaker") or not status.endswith("_FAILED"):
        return False
    # After a failed update the old Lambda may still work, so it stays while it has something to look after.
    is_released = all(stacks[each].empty for each in ("lustre", "compute") if each in stacks)
    return not stacks[kind].was_complete or (kind == "teardown" and is_released)


def way_out(cloud: Cloud, kind: StackKind, stacks: Mapping[StackKind, Stack]) -> str:
    """What to do about a stack that has failed."""
    stack = stacks[kind]
    if stack.empty or is_replaceable(kind, stacks):
        return f"Fix the cause, and run {building_text(cloud, kind)}."
    rebuilding = rebuilding_text(cloud, "compute" if kind == "teardown" else kind)
    if not stack.status.startswith("UPDATE"):
        return f"Run {rebuilding}."
    verb = "continue-update-rollback" if "ROLLBACK" in stack.status else "rollback-stack"
    return f"Fix the cause, and run {_cloudformation_text(cloud, verb, kind)}. If that fails, run {rebuilding}."
