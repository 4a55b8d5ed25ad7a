"""Validates a construct's arguments by the rules for a profile's keys. Unresolved tokens are not validated."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from aws_cdk import Token

from constructs import Construct
from gpuyard.hardware.validation import ValidationProblem
from gpuyard.profile.values import BadValueError, Reader

T = TypeVar("T")


def refuse(construct: Construct, problems: Iterable[ValidationProblem]) -> None:
    """Raises one ValueError that lists all the problems. Does nothing if there are none."""
    if messages := [f"{construct.node.path}: {each.argument}: {each.problem}. {each.fix}" for each in problems]:
        raise ValueError("\n".join(messages))


def checked(construct: Construct, argument: str, value: T, reader: Reader, *, allow_token: bool = True) -> T:
    """Returns the value as `reader` normalizes it, or raises ValueError. A token is returned unchanged."""
    if Token.is_unresolved(value):
        if not allow_token:
            problem = "this cannot be a token, because it determines which resources are created"
            refuse(construct, [ValidationProblem(argument, problem, "Pass a literal value.")])
        return value
    try:
        value = reader.read(value)
    except BadValueError as error:
        refuse(construct, [ValidationProblem(argument, error.problem, error.fix)])
    return value
