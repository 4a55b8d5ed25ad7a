"""Evaluates a bucket policy or a key policy for one request by a role.

IAM's policy simulator cannot do this: it needs an existing role, and FSx creates its role together with the file
system. A result is True, False, or None if it depends on something that is not known here. A preflight check fails only
on a result that is certain.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

Statement = Mapping[str, Any]

_OPERATOR = re.compile(
    r"(?P<set>ForAnyValue:|ForAllValues:)?(?:String|Arn|Bool)(?P<negated>Not)?(?P<test>Equals|Like|)(?P<optional>IfExists)?"
)


@dataclass(frozen=True)
class Request:
    """A request by a role to perform an action on a resource."""

    role_arn: str
    action: str
    resource: str
    # The condition keys that are known, with None for one that the request is known to lack.
    context: Mapping[str, str | None]

    @property
    def account(self) -> str:
        return self.role_arn.split(":")[4]


def statements_of(policy: str) -> list[Statement]:
    """Returns the statements of a policy in JSON."""
    return _as_list(json.loads(policy).get("Statement", []))


def allows(statements: Iterable[Statement], request: Request) -> bool | None:
    """Whether the policy by itself allows the request, with no help from the role's own policies."""
    answers = [(each["Effect"], applies(each, request)) for each in statements]
    allowed = _any(answer for effect, answer in answers if effect == "Allow")
    denied = _any(answer for effect, answer in answers if effect == "Deny")
    return _all([allowed, _not(denied)])


def applies(statement: Statement, request: Request) -> bool | None:
    """Whether a statement's principal, action, resource and conditions all match the request."""
    conditions = (
        _condition_holds(operator, key, _as_list(values), request)
        for operator, tests in statement.get("Condition", {}).items()
        for key, values in tests.items()
    )
    return _all(
        [
            _names_role(statement, request),
            _element_matches(statement, "Action", request.action),
            _element_matches(statement, "Resource", request.resource),
            *conditions,
        ]
    )


def _names_role(statement: Statement, request: Request) -> bool | None:
    if (principal := statement.get("Principal")) is None:
        return None
    named = set(_as_list(principal.get("AWS", []) if isinstance(principal, dict) else principal))
    account = {request.account, f"{request.role_arn.partition(':role/')[0]}:root"}
    # Denying an account denies all its roles, but allowing it only leaves the decision to each role's own policies.
    return bool(named & {"*", request.role_arn, *(account if statement["Effect"] == "Deny" else ())})


def _element_matches(statement: Statement, element: str, value: str) -> bool | None:
    negated = f"Not{element}" in statement
    patterns = _as_list(statement.get(f"Not{element}" if negated else element, []))
    if element == "Action":
        patterns, value = [pattern.lower() for pattern in patterns], value.lower()
    found = _any(_matches(pattern, value) for pattern in patterns)
    return _not(found) if negated else found


def _condition_holds(operator: str, key: str, wanted: list[Any], request: Request) -> bool | None:
    known = {"aws:PrincipalArn": request.role_arn, "aws:PrincipalAccount": request.account, **request.context}
    by_lower_case = {name.lower(): value for name, value in known.items()}
    if key.lower() not in by_lower_case:
        return None
    value = by_lower_case[key.lower()]
    texts = [str(each).lower() if isinstance(each, bool) else str(each) for each in wanted]
    if operator == "Null":
        return ("true" if value is None else "false") in texts
    if (parts := _OPERATOR.fullmatch(operator)) is None:
        return None
    if value is None:
        if parts["optional"]:
            return True
        return parts["set"] == "ForAllValues:" if parts["set"] else bool(parts["negated"])
    # ArnEquals takes wildcards, as ArnLike does.
    wildcards = parts["test"] == "Like" or "Arn" in operator
    found = _any(_matches(text, value, wildcards=wildcards) for text in texts)
    return _not(found) if parts["negated"] else found


def _matches(pattern: str, value: str, *, wildcards: bool = True) -> bool | None:
    if "${" in pattern:
        return None
    # IAM has the shell's wildcards * and ?, but treats brackets literally.
    return fnmatchcase(value, pattern.replace("[", "[[]")) if wildcards else value == pattern


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _not(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def _any(answers: Iterable[bool | None]) -> bool | None:
    """Returns the three-valued OR of the answers, in which None means unknown."""
    found = set(answers)
    return True if True in found else None if None in found else False


def _all(answers: Iterable[bool | None]) -> bool | None:
    """Returns the three-valued AND of the answers, in which None means unknown."""
    return _not(_any(map(_not, answers)))
