"""Creates, updates, rolls back and deletes one stack's resources."""

from __future__ import annotations

import functools
import re
import threading
import time
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from botocore.exceptions import ClientError

from gpuyard.aws.clients import error_code
from gpuyard.sandbox.cloudformation.providers import Request, Services
from gpuyard.sandbox.cloudformation.registry import provider_for
from gpuyard.sandbox.cloudformation.template import Resolver, TemplateError, dependencies_of, in_dependency_order
from gpuyard.sandbox.context import Json
from gpuyard.sandbox.settings import ACCOUNT

# This matches the error codes with which services report that a resource does not exist.
_NOT_FOUND = re.compile(r"NotFound|NoSuch|\.Unknown$")
_NOT_ALL_DELETED = "One or more resources could not be deleted."


@dataclass(frozen=True)
class Version:
    """Everything that one deploy gives a stack: the template, parameters, tags and service role."""

    body: str = "{}"
    template: Json = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)
    # The parameters' values, after those that name SSM parameters have been looked up.
    values: dict[str, str] = field(default_factory=dict)
    tags: list[Json] = field(default_factory=list)
    role_arn: str | None = None


@dataclass(frozen=True)
class Resource:
    """A resource of a stack: its definition in the template, its resolved properties and its attributes."""

    logical_id: str
    definition: Json
    properties: Json
    attributes: Json

    @property
    def type(self) -> str:
        return str(self.definition["Type"])


@dataclass
class _Operation:
    """What a creation or an update has done so far, for its cleanup or its rollback."""

    previous: Version
    before: dict[str, Resource]
    # The resources that were updated in place, with the properties that they were given.
    updated: dict[str, Json] = field(default_factory=dict)
    created: list[Resource] = field(default_factory=list)


class _ResourceError(Exception):
    """A resource failed to be created, updated or deleted."""


class Stack:
    """One emulated stack, with its status, events, resources and outputs."""

    def __init__(self, services: Services, region: str, name: str, stacks_in_region: Callable[[], list[Stack]]) -> None:
        self._services, self._stacks_in_region = services, stacks_in_region
        self.region, self.name = region, name
        self.id = f"arn:aws:cloudformation:{region}:{ACCOUNT}:stack/{name}/{uuid.uuid4()}"
        self._context = services.context
        # Like the events' timestamps, these times are on the system clock.
        self.created = time.time()
        self.updated: float | None = None
        # The thread that works on the stack's resources holds this lock.
        self._work_lock = threading.Lock()
        self.status_lock = threading.RLock()
        self._operation = _Operation(Version(), {})
        # After a rollback has failed, the resources that the update had replaced and not yet deleted.
        self._superseded: list[Resource] = []
        self.version = Version()
        self.resources: dict[str, Resource] = {}
        self.outputs: list[Json] = []
        self.imports: set[str] = set()
        self.events: list[Json] = []
        self.termination_protection = False
        self.enter("REVIEW_IN_PROGRESS")

    @property
    def exports(self) -> dict[str, str]:
        return _exports(self.outputs)

    def enter(self, status: str, reason: str | None = None) -> None:
        """Sets the stack's status, and records an event for it."""
        self._event(self.name, "AWS::CloudFormation::Stack", self.id, status, reason)
        self.status, self.reason = status, reason

    def _event(self, logical_id: str, kind: str, physical_id: str, status: str, reason: str | None = None) -> None:
        self.events.append(
            {
                "StackId": self.id,
                "StackName": self.name,
                "EventId": str(uuid.uuid4()),
                # This is the system time, because the CDK CLI shows only the events that are later than its own start.
                "Timestamp": time.time(),
                "LogicalResourceId": logical_id,
                "PhysicalResourceId": physical_id,
                "ResourceType": kind,
                "ResourceStatus": status,
                "ResourceStatusReason": reason,
            }
        )

    def resolver(self, version: Version, imports: set[str]) -> Resolver:
        """Returns a resolver for the version's template, which adds each export that it reads to `imports`."""

        def imported(name: str) -> str:
            for stack in self._stacks_in_region():
                if name in stack.exports:
                    imports.add(name)
                    return stack.exports[name]
            raise TemplateError(f"No export named {name} found")

        pseudo = {
            "AWS::AccountId": ACCOUNT,
            "AWS::Partition": "aws",
            "AWS::Region": self.region,
            "AWS::StackId": self.id,
            "AWS::StackName": self.name,
            "AWS::URLSuffix": "amazonaws.com",
        }
        return Resolver(
            version.template, pseudo | version.values, lambda name: self.resources[name].attributes, imported
        )

    def importer_of(self, export: str) -> Stack | None:
        """Returns a stack that imports this export, or None."""
        return next((stack for stack in self._stacks_in_region() if export in stack.imports), None)

    def _wait_in_status(self, status: str, seconds: float = 0) -> None:
        """Waits for `seconds`, and then for as long as a file under hold/ keeps the stack in this status."""
        self._context.clock.sleep(seconds)
        self._context.wait_until(lambda: self.status != status or not self._context.is_held(f"{self.name}.{status}"))

    def apply(self, version: Version) -> None:
        """Carries out a creation or an update, including any rollback, once the stack is in its IN_PROGRESS status."""
        with self._work_lock:
            if self.status != "DELETE_IN_PROGRESS":
                self._apply(version, self.status)

    def _apply(self, version: Version, status: str) -> None:
        creating = status == "CREATE_IN_PROGRESS"
        self._operation = operation = _Operation(self.version, dict(self.resources))
        self.version = version
        imports = set[str]()
        try:
            resolver = self.resolver(version, imports)
            wanted = {name: each for name, each in version.template["Resources"].items() if resolver.applies(each)}
            for name in in_dependency_order(wanted):
                # DeleteStack interrupts a creation.
                if self.status != status:
                    return
                self._create_or_update(name, wanted[name], resolver)
            outputs = self._outputs(version.template, resolver)
        except (_ResourceError, TemplateError) as error:
            if self.advance(status, "ROLLBACK_IN_PROGRESS" if creating else "UPDATE_ROLLBACK_IN_PROGRESS", str(error)):
                (self._roll_back_creation if creating else self._roll_back_update)()
            return
        self.imports |= imports
        self._wait_in_status(status)
        self.outputs, self.imports = outputs, imports
        if creating:
            self.advance(status, "CREATE_COMPLETE")
            return
        self.enter("UPDATE_COMPLETE_CLEANUP_IN_PROGRESS")
        self._wait_in_status(self.status)
        replaced, removed = {each.logical_id for each in operation.created}, []
        for name in reversed(in_dependency_order({name: each.definition for name, each in operation.before.items()})):
            if name not in wanted:
                removed.append(self._remove(self.resources.pop(name), "DeletionPolicy"))
            elif name in replaced:
                old = replace(operation.before[name], definition=wanted[name])
                removed.append(self._remove(old, "UpdateReplacePolicy"))
        self.enter("UPDATE_COMPLETE", None if all(removed) else f"Update successful. {_NOT_ALL_DELETED}")

    def advance(self, expected: str, status: str, reason: str | None = None) -> bool:
        """Enters `status` if the stack is still in `expected`, which another thread may have changed."""
        with self.status_lock:
            if unchanged := self.status == expected:
                self.enter(status, reason)
            return unchanged

    def _roll_back_creation(self) -> None:
        self._wait_in_status("ROLLBACK_IN_PROGRESS", self._context.settings.durations.rollback)
        failure = self._remove_all(just_created=True)
        self.enter("ROLLBACK_FAILED" if failure else "ROLLBACK_COMPLETE", failure)

    def continue_rollback(self, skipped: Collection[str]) -> None:
        """Carries out ContinueUpdateRollback, once the stack is in UPDATE_ROLLBACK_IN_PROGRESS."""
        with self._work_lock:
            for name in skipped:
                del self._operation.updated[name]
                self.resources[name] = old = self._operation.before[name]
                self._event(name, old.type, old.attributes["Ref"], "UPDATE_COMPLETE", "Skipped during the rollback")
            self._roll_back_update()

    @property
    def not_rolled_back(self) -> list[str]:
        """The logical ids of the resources whose in-place update has not been rolled back."""
        return list(self._operation.updated)

    def _roll_back_update(self) -> None:
        self._wait_in_status("UPDATE_ROLLBACK_IN_PROGRESS", self._context.settings.durations.rollback)
        operation = self._operation
        self.version = operation.previous
        for name, given in list(operation.updated.items()):
            old = operation.before[name]
            if self._try_step("UPDATE", old, provider_for(old.type).update, given):
                del operation.updated[name]
        if operation.updated:
            replaced = (operation.before.get(each.logical_id) for each in operation.created)
            self._superseded = [each for each in replaced if each]
            self.enter("UPDATE_ROLLBACK_FAILED", _failed_to("update", operation.updated))
            return
        self.resources, self._superseded = dict(operation.before), []
        self.enter("UPDATE_ROLLBACK_COMPLETE_CLEANUP_IN_PROGRESS")
        self._wait_in_status(self.status)
        removed = [self._remove(each, "DeletionPolicy", just_created=True) for each in reversed(operation.created)]
        self.enter("UPDATE_ROLLBACK_COMPLETE", None if all(removed) else _NOT_ALL_DELETED)

    def _create_or_update(self, name: str, definition: Json, resolver: Resolver) -> None:
        old = self.resources.get(name)
        new = Resource(name, definition, resolver.resolve(definition.get("Properties", {})), {})
        provider = provider_for(new.type)
        if old and old.properties == new.properties:
            # CloudFormation does not check a resource whose properties are unchanged, so a missing one stays missing.
            attributes = old.attributes
        elif old and not provider.must_replace(old.properties, new.properties):
            self._operation.updated[name] = new.properties
            changed = self._run_step("UPDATE", replace(new, attributes=old.attributes), provider.update, old.properties)
            attributes = old.attributes | (changed or {})
        else:
            attributes = self._run_step("UPDATE" if old else "CREATE", new, provider.create)
            self._operation.created.append(replace(new, attributes=attributes))
        self.resources[name] = replace(new, attributes=attributes)

    def _outputs(self, template: Json, resolver: Resolver) -> list[Json]:
        outputs = [
            {
                "OutputKey": key,
                "OutputValue": resolver.resolve(output["Value"]),
                "ExportName": resolver.resolve(output.get("Export", {}).get("Name")),
            }
            for key, output in template.get("Outputs", {}).items()
            if resolver.applies(output)
        ]
        for export, value in self.exports.items():
            if _exports(outputs).get(export) != value and (importer := self.importer_of(export)):
                raise TemplateError(f"Export {export} cannot be updated as it is in use by {importer.name}")
        return outputs

    def _run_step(
        self, action: str, resource: Resource, step: Callable[[Request], Any], old: Json | None = None
    ) -> Any:
        """Runs one function of a provider, and records its events. Raises _ResourceError if it fails."""
        event = functools.partial(self._event, resource.logical_id, resource.type, resource.attributes.get("Ref", ""))
        event(f"{action}_IN_PROGRESS")
        request = Request(
            services=self._services,
            region=self.region,
            stack_id=self.id,
            logical_id=resource.logical_id,
            type=resource.type,
            properties=resource.properties,
            attributes=resource.attributes,
            old_properties=old or {},
        )
        try:
            for subject in (resource.logical_id, resource.type):
                if message := self._context.injected_failure(f"{self.name}.{action.lower()}.{subject}"):
                    raise RuntimeError(message)
            result = step(request)
        except Exception as error:
            already_gone = isinstance(error, ClientError) and _NOT_FOUND.search(error_code(error))
            if action != "DELETE" or not already_gone:
                event(f"{action}_FAILED", str(error) or repr(error))
                raise _ResourceError(_failed_to(action.lower(), [resource.logical_id])) from error
            result = None
        event(f"{action}_COMPLETE")
        return result

    def _try_step(
        self, action: str, resource: Resource, step: Callable[[Request], Any], old: Json | None = None
    ) -> bool:
        try:
            self._run_step(action, resource, step, old)
        except _ResourceError:
            return False
        return True

    def _remove(self, resource: Resource, policy_name: str, *, just_created: bool = False) -> bool:
        """Deletes a resource unless the named policy retains it. Returns False if the deletion failed."""
        policy = resource.definition.get(policy_name)
        if policy == "Retain" or (policy == "RetainExceptOnCreate" and not just_created):
            self._event(resource.logical_id, resource.type, resource.attributes["Ref"], "DELETE_SKIPPED")
            return True
        return self._try_step("DELETE", resource, provider_for(resource.type).delete)

    def _remove_all(self, *, just_created: bool = False) -> str | None:
        """Deletes all resources except those that a failed one depends on. Returns the reason if any failed."""
        failed = []
        for name in reversed(in_dependency_order({name: each.definition for name, each in self.resources.items()})):
            if any(name in dependencies_of(other.definition) for other in self.resources.values()):
                continue
            if self._remove(self.resources[name], "DeletionPolicy", just_created=just_created):
                del self.resources[name]
            else:
                failed.append(name)
        return _failed_to("delete", failed) if failed else None

    def delete(self, retained: Collection[str], *, force: bool) -> None:
        """Deletes the stack, once it is in DELETE_IN_PROGRESS. `force` retains whatever cannot be deleted."""
        with self._work_lock:
            self._wait_in_status("DELETE_IN_PROGRESS", self._context.settings.durations.deletion)
            for name in retained:
                kept = self.resources.pop(name)
                self._event(name, kept.type, kept.attributes["Ref"], "DELETE_SKIPPED")
            while self._superseded:
                self._remove(self._superseded.pop(), "DeletionPolicy")
            if force:
                for name in reversed(
                    in_dependency_order({name: each.definition for name, each in self.resources.items()})
                ):
                    self._remove(self.resources.pop(name), "DeletionPolicy")
            if failure := self._remove_all():
                self.enter("DELETE_FAILED", failure)
            else:
                self.outputs, self.imports = [], set()
                self.enter("DELETE_COMPLETE")


def _failed_to(action: str, names: Collection[str]) -> str:
    return f"The following resource(s) failed to {action}: [{', '.join(names)}]."


def _exports(outputs: list[Json]) -> dict[str, str]:
    return {output["ExportName"]: output["OutputValue"] for output in outputs if output["ExportName"]}
