"""Resolves a template's intrinsic functions, and sorts its resources by their dependencies."""

from __future__ import annotations

import base64
import graphlib
import ipaddress
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpuyard.sandbox.context import Json

_NO_VALUE = object()
_SUBSTITUTION = re.compile(r"\$\{([^!}][^}]*)\}")


class TemplateError(Exception):
    """The template is invalid, or uses something that the sandbox does not emulate."""


@dataclass(frozen=True)
class Resolver:
    """Evaluates the conditions and intrinsic functions of one template."""

    template: Json
    # The values of the parameters and pseudo parameters.
    values: Mapping[str, Any]
    # Returns a resource's attributes, with its physical id under "Ref".
    attributes: Callable[[str], Mapping[str, Any]]
    imported: Callable[[str], str]

    def applies(self, definition: Json) -> bool:
        """Whether a resource or an output has no condition, or one that is true."""
        return "Condition" not in definition or bool(self.resolve({"Condition": definition["Condition"]}))

    def resolve(self, node: Any) -> Any:
        """Returns a part of the template with its intrinsic functions evaluated."""
        if isinstance(node, list):
            return [item for item in map(self.resolve, node) if item is not _NO_VALUE]
        if not isinstance(node, dict):
            return node
        if len(node) == 1:
            ((name, argument),) = node.items()
            if name == "Condition" and isinstance(argument, str):
                return self.resolve(self.template["Conditions"][argument])
            if name == "Fn::If":
                return self.resolve(argument[1 if self.resolve({"Condition": argument[0]}) else 2])
            if name == "Ref" or name.startswith("Fn::"):
                return self._function(name, self.resolve(argument))
        return {key: value for key, item in node.items() if (value := self.resolve(item)) is not _NO_VALUE}

    def _function(self, name: str, argument: Any) -> Any:
        functions: dict[str, Callable[..., Any]] = {
            "Ref": self._lookup,
            "Fn::GetAtt": lambda *parts: self._lookup(".".join(parts)),
            "Fn::ImportValue": self.imported,
            "Fn::Sub": lambda text, variables=None: _SUBSTITUTION.sub(
                lambda match: str(
                    variables[match[1]] if variables and match[1] in variables else self._lookup(match[1])
                ),
                text,
            ).replace("${!", "${"),
            "Fn::Join": lambda separator, parts: separator.join(map(str, parts)),
            "Fn::Split": lambda separator, text: text.split(separator),
            "Fn::Select": lambda index, items: items[int(index)],
            "Fn::Base64": lambda text: base64.b64encode(text.encode()).decode(),
            "Fn::GetAZs": lambda region: [f"{region or self.values['AWS::Region']}{letter}" for letter in "abc"],
            "Fn::Cidr": lambda block, count, bits: [
                str(subnet)
                for subnet in itertools.islice(
                    ipaddress.ip_network(block).subnets(new_prefix=32 - int(bits)), int(count)
                )
            ],
            "Fn::FindInMap": lambda table, row, column: self.template["Mappings"][table][row][column],
            "Fn::Equals": lambda left, right: str(left) == str(right),
            "Fn::Not": lambda value: not value,
            "Fn::And": lambda *values: all(values),
            "Fn::Or": lambda *values: any(values),
        }
        if name not in functions:
            raise TemplateError(f"The sandbox does not emulate {name}")
        return functions[name](*argument) if isinstance(argument, list) else functions[name](argument)

    def _lookup(self, name: str) -> Any:
        if name == "AWS::NoValue":
            return _NO_VALUE
        if name in self.values:
            return self.values[name]
        resource, _, attribute = name.partition(".")
        try:
            return self.attributes(resource)[attribute or "Ref"]
        except KeyError:
            raise TemplateError(f"{name} cannot be resolved") from None


def _arguments_of(function: str, node: Any) -> Iterator[Any]:
    """Yields the argument of each use of an intrinsic function in a part of a template."""
    if isinstance(node, dict):
        if function in node:
            yield node[function]
        node = list(node.values())
    if isinstance(node, list):
        for item in node:
            yield from _arguments_of(function, item)


def dependencies_of(definition: Json) -> set[str]:
    """Returns the names of the resources and parameters that a resource refers to or depends on."""
    properties, declared = definition.get("Properties", {}), definition.get("DependsOn", [])
    names = {declared} if isinstance(declared, str) else set(declared)
    names.update(_arguments_of("Ref", properties))
    names.update(each[0] if isinstance(each, list) else each for each in _arguments_of("Fn::GetAtt", properties))
    for each in _arguments_of("Fn::Sub", properties):
        names.update(_SUBSTITUTION.findall(each if isinstance(each, str) else each[0]))
    return {name.partition(".")[0] for name in names}


def in_dependency_order(resources: Mapping[str, Json]) -> list[str]:
    """Sorts logical ids so that each resource comes after those that it depends on."""
    graph = {name: sorted(dependencies_of(definition) & set(resources)) for name, definition in resources.items()}
    try:
        return list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        raise TemplateError(f"Circular dependency between resources: {error.args[1]}") from None
