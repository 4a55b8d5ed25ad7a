"""Everything that gpuyard_constructs and gpuyard_stacks export documents its arguments and attributes."""

import ast
import dataclasses
import inspect
import re

import pytest

import gpuyard_constructs
import gpuyard_stacks

EXPORTED = [getattr(module, name) for module in (gpuyard_constructs, gpuyard_stacks) for name in module.__all__]
CLASSES = [each for each in EXPORTED if inspect.isclass(each)]


def own_classes(cls):
    """The class and its base classes, without those of CDK and Python."""
    return [each for each in cls.__mro__ if each.__module__.startswith("gpuyard")]


def public_members(cls, is_wanted):
    names = {name for owner in own_classes(cls) for name in vars(owner) if not name.startswith("_")}
    return [member for name in sorted(names) if is_wanted(member := getattr(cls, name))]


CALLABLES = EXPORTED + [method for cls in CLASSES for method in public_members(cls, inspect.isfunction)]
PROPERTIES = [each.fget for cls in CLASSES for each in public_members(cls, lambda member: isinstance(member, property))]


def qualified_name(value):
    return value.__qualname__


def section(value, heading):
    """The entries of one section of a docstring, as a description by name."""
    found = re.search(rf"^{heading}:\n((?:    .*\n?)+)", inspect.cleandoc(value.__doc__ or ""), re.MULTILINE)
    entries = re.findall(r"^    (\w+): (\S.*(?:\n        .*)*)", found[1] if found else "", re.MULTILINE)
    return {name: " ".join(description.split()) for name, description in entries}


def parameters(value):
    # jsii's metaclass and Protocol both hide a class's own signature.
    function = value.__init__ if inspect.isclass(value) else value
    if not function.__module__.startswith("gpuyard"):
        return []
    return [each for each in inspect.signature(function).parameters.values() if each.name != "self"]


def attributes(cls):
    """The public attributes that the class declares or assigns. A dataclass's fields count as its arguments."""
    names = set()
    for owner in own_classes(cls):
        names.update(inspect.get_annotations(owner))
        for node in ast.walk(ast.parse(inspect.getsource(owner))):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                names.add(node.attr)
    if dataclasses.is_dataclass(cls):
        names -= {field.name for field in dataclasses.fields(cls)}
    return {name for name in names if not name.startswith("_")}


@pytest.mark.parametrize("value", CALLABLES + PROPERTIES, ids=qualified_name)
def test_a_docstring_starts_with_a_sentence(value):
    assert (value.__doc__ or "").partition("\n")[0].endswith(".")


@pytest.mark.parametrize("value", CALLABLES, ids=qualified_name)
def test_exactly_the_existing_arguments_are_documented(value):
    assert set(section(value, "Args")) == {each.name for each in parameters(value)}


@pytest.mark.parametrize("value", CALLABLES, ids=qualified_name)
def test_an_argument_states_its_default_or_that_it_is_required(value):
    documented = section(value, "Args")
    for each in parameters(value):
        if each.default is each.empty:
            assert each.kind is not each.KEYWORD_ONLY or "Required." in documented[each.name], each.name
        else:
            _, has_default, default = documented[each.name].partition("Default: ")
            assert has_default, each.name
            if isinstance(each.default, str | int):
                assert re.match(rf'"?{re.escape(str(each.default))}"?[.,]', default), each.name


@pytest.mark.parametrize("cls", CLASSES, ids=qualified_name)
def test_exactly_the_existing_attributes_are_documented(cls):
    assert set(section(cls, "Attributes")) == attributes(cls)
