"""Computes what a change set would do to a stack."""

from __future__ import annotations

from gpuyard.sandbox.cloudformation.registry import provider_for
from gpuyard.sandbox.cloudformation.stack import Resource, Stack, Version
from gpuyard.sandbox.cloudformation.template import Resolver, TemplateError, dependencies_of, in_dependency_order
from gpuyard.sandbox.context import Json


def changes(stack: Stack, version: Version) -> list[Json]:
    """Lists the resource changes that deploying this version would make, as DescribeChangeSet reports them."""
    resolver = stack.resolver(version, set())
    wanted = {name: each for name, each in version.template["Resources"].items() if resolver.applies(each)}
    found: dict[str, Json] = {}
    for name in in_dependency_order(wanted):
        # This raises for a type that is not emulated, before any resource is created.
        provider_for(wanted[name]["Type"])
        if name not in stack.resources:
            found[name] = {"Action": "Add", "ResourceType": wanted[name]["Type"]}
        elif modification := _modification(stack.resources[name], wanted[name], resolver, found):
            found[name] = modification
    for name in set(stack.resources) - set(wanted):
        found[name] = {"Action": "Remove", "ResourceType": stack.resources[name].type}
    return [{"Type": "Resource", "ResourceChange": {"LogicalResourceId": name, **c}} for name, c in found.items()]


def _modification(old: Resource, definition: Json, resolver: Resolver, earlier: dict[str, Json]) -> Json | None:
    """Describes the change to an existing resource, or returns None if it is unchanged.

    `earlier` has the changes found so far. A property that refers to a new or replaced resource counts as changed.
    """
    new_or_replaced = {name for name, change in earlier.items() if change.get("Replacement", "True") == "True"}
    after: Json = {}
    for key, value in definition.get("Properties", {}).items():
        try:
            unknown = bool(dependencies_of({"Properties": {key: value}}) & new_or_replaced)
            after |= {key: "(known after the deploy)"} if unknown else resolver.resolve({key: value})
        except TemplateError:
            after[key] = "(known after the deploy)"
    provider = provider_for(old.type)
    targets = [
        {
            "Attribute": "Properties",
            "Name": key,
            "RequiresRecreation": "Always" if provider.must_replace({}, {key: True}) else "Never",
        }
        for key in sorted({*after, *old.properties})
        if after.get(key) != old.properties.get(key)
    ]
    others = ("Metadata", "DeletionPolicy", "UpdateReplacePolicy")
    targets += [{"Attribute": key} for key in others if definition.get(key) != old.definition.get(key)]
    if not targets:
        return None
    return {
        "Action": "Modify",
        "ResourceType": old.type,
        "PhysicalResourceId": old.attributes["Ref"],
        "Replacement": str(any(target.get("RequiresRecreation") == "Always" for target in targets)),
        "Scope": sorted({target["Attribute"] for target in targets}),
        "Details": [
            {"Target": target, "Evaluation": "Static", "ChangeSource": "DirectModification"} for target in targets
        ],
    }
