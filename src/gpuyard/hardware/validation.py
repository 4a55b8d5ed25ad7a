"""The validation error that the profile's rules and the constructs share."""

from typing import NamedTuple


class ValidationProblem(NamedTuple):
    """A reason why AWS would reject a setting. `argument` is both the profile's key and the construct's argument."""

    argument: str
    problem: str
    fix: str
