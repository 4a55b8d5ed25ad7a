"""Lists the names that users type and import. Used under the release and under today's code."""

import dataclasses
import importlib
import inspect
import re

import typer
from pydantic import BaseModel

from gpuyard.cli.app import build_app
from gpuyard.profile.rules import POOL_RULES, PROFILE_RULES
from gpuyard.profile.schema import profile_schema
from gpuyard.profile.section import Section
from tests.released.modules import contract
from tests.released.type_schemas import describe

PUBLIC_MODULES = ("gpuyard.profile", "gpuyard_constructs", "gpuyard_stacks")


def commands():
    """Each command's positional arguments in order, and its options by every spelling."""

    def described(parameter):
        return {
            "required": parameter.required,
            "many": parameter.multiple or parameter.nargs == -1,
            "flag": getattr(parameter, "is_flag", False),
            "default": None if parameter.default is None else str(parameter.default),
            "choices": describe(parameter.type_descriptor.annotation).get("values", []),
        }

    main = typer.main.get_command(build_app())
    return {
        name: {
            "arguments": [described(each) for each in command.params if each.param_type_name == "argument"],
            "options": {
                spelling: described(each)
                for each in command.params
                if each.param_type_name == "option"
                for spelling in (*each.opts, *each.secondary_opts)
            },
        }
        for name, command in {"gpuyard": main, **main.commands}.items()
    }


def rule_names():
    return sorted(rule.__name__.replace("_", "-") for rule in (*PROFILE_RULES, *POOL_RULES))


def profile_choices():
    """The values of each profile key that takes one of a list."""

    def choices(schema):
        options = [*schema.get("anyOf", []), *([schema["items"]] if "items" in schema else [])]
        own = [*schema.get("enum", []), *([schema["const"]] if "const" in schema else [])]
        return own + [value for option in options for value in choices(option)]

    sections = profile_schema()["$defs"]
    keys = {f"{name}.{key}": schema for name in sections for key, schema in sections[name]["properties"].items()}
    return {key: values for key, schema in keys.items() if (values := choices(schema))}


def job_contract():
    return {
        "variables": contract.job_variables("tune", "/fsx/checkpoints/tune", {"the-pile": "/fsx/datasets/the-pile"}),
        "checkpoints": contract.checkpoints_uri("bucket", "runs", "tune"),
        # A name that is added here is refused by `run --env`, where the release took it.
        "reserved": sorted(contract.RESERVED_VARIABLES),
    }


def _parameters(function):
    def default(parameter):
        plain = isinstance(parameter.default, str | int | float | tuple | None)
        return "required" if parameter.default is parameter.empty else repr(parameter.default) if plain else "an object"

    return {
        name: {"position": None if each.kind is each.KEYWORD_ONLY else index, "default": default(each)}
        for index, (name, each) in enumerate(inspect.signature(function).parameters.items())
    }


def exported_names():
    """The parameters of each exported function, constructor and method. An attribute has none."""
    found = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value):
                found[path] = _parameters(value)
                continue
            if is_model := issubclass(value, BaseModel):
                # A model is built on its first use, and until then its signature is only `**data`.
                value.model_rebuild()
            found[path] = _parameters(value if is_model or dataclasses.is_dataclass(value) else value.__init__)
            for owner in (
                each for each in value.__mro__ if each.__module__.startswith("gpuyard") and each is not Section
            ):
                assigned = re.findall(r"self\.(\w+)(?:: [^=\n]+)? = ", inspect.getsource(owner))
                members = (*vars(owner), *inspect.get_annotations(owner), *assigned)
                for member in (each for each in members if not each.startswith(("_", "model_"))):
                    attribute = getattr(value, member, None)
                    found[f"{path}.{member}"] = _parameters(attribute) if inspect.isroutine(attribute) else {}
    return found
