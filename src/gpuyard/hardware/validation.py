"""A reason why AWS would refuse something, worded to serve profiles and constructs alike."""

from typing import NamedTuple


class ValidationProblem(NamedTuple):
    argument: str
    problem: str
    fix: str
