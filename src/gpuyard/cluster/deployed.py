"""Reads the profiles and the teardown policy that a cluster's stacks were deployed with."""

from __future__ import annotations

import json
from collections.abc import Mapping

from gpuyard.aws.clients import Aws
from gpuyard.aws.stacks import Stack, template_of
from gpuyard.profile.stored import FORMAT, METADATA_KEY, StoredProfile
from gpuyard.teardown.policy import POLICY_VARIABLE, Policy
from gpuyard.util import codec
from gpuyard.util.errors import OperationError
from gpuyard.util.names import StackKind

# A stack that names no storage was built without any, even if the base stack's profile has some by now.
_NO_STORAGE = json.dumps({"format": FORMAT, "profile": {"storage": {}}})


def _stored_text(aws: Aws, stack: Stack) -> str:
    template = template_of(aws, stack)
    for element in (template, *template.get("Resources", {}).values()):
        if METADATA_KEY in element.get("Metadata", {}):
            return str(element["Metadata"][METADATA_KEY])
    raise OperationError(f"The stack {stack.name} has no profile in its metadata, so it was not deployed from one.")


def stored_profile(aws: Aws, base: Stack) -> StoredProfile:
    """Returns the profile that is stored in the base stack's template."""
    return StoredProfile.decode(_stored_text(aws, base))


def deployed_profiles(aws: Aws, stacks: Mapping[StackKind, Stack]) -> dict[StackKind, StoredProfile]:
    """Returns the profile of each stack. They can differ after a deploy that failed halfway."""
    if "base" not in stacks or stacks["base"].empty:
        return {}
    base_text = _stored_text(aws, stacks["base"])
    profiles: dict[StackKind, StoredProfile] = {"base": StoredProfile.decode(base_text)}
    for kind in ("lustre", "compute"):
        if kind in stacks and not stacks[kind].empty:
            profiles[kind] = StoredProfile.decode(base_text, _NO_STORAGE, _stored_text(aws, stacks[kind]))
    return profiles


def deployed_policy(aws: Aws, teardown: Stack) -> Policy | None:
    """Returns the policy that the teardown Lambda was deployed with, or None if its template has none."""
    for resource in template_of(aws, teardown).get("Resources", {}).values():
        if text := resource.get("Properties", {}).get("Environment", {}).get("Variables", {}).get(POLICY_VARIABLE):
            return codec.decode(Policy, text)
    return None
