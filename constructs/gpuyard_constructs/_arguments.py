"""Checks a construct's arguments as a profile's keys are checked, but lets tokens pass."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from aws_cdk import Token

from constructs import Construct
from gpuyard.hardware.validation import ValidationProblem
from gpuyard.profile.values import BadValueError, Reader

T = TypeVar("T")


def refuse(construct: Construct, objections: Iterable[ValidationProblem]) -> None:
    if messages := [f"{construct.node.path}: {o.argument}: {o.problem}. {o.fix}" for o in objections]:
        raise ValueError("\n".join(messages))


def checked(construct: Construct, argument: str, value: T, reader: Reader, *, allow_token: bool = True) -> T:
    if Token.is_unresolved(value):
        if not allow_token:
            problem = "this cannot be a token, because it decides which resources there are"
            refuse(construct, [ValidationProblem(argument, problem, "Give the value itself.")])
        return value
    try:
        value = reader.read(value)
    except BadValueError as error:
        refuse(construct, [ValidationProblem(argument, error.problem, error.fix)])
    return value
