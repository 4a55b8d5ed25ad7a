"""The result of one preflight check."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Check:
    """One line of the preflight report: what was checked, what was found, and how to fix it.

    A `failed` result stops the deploy. `unknown` means that the check could not be carried out.
    """

    name: str
    result: Literal["passed", "warning", "unknown", "failed"]
    detail: str
    fix: str | None = None

    def blocking_only_if(self, needed: bool) -> Check:
        """Turns a failure into a warning if the deploy does not need what failed."""
        if needed or self.result != "failed":
            return self
        return replace(self, result="warning", detail=f"{self.detail}; this deploy does not depend on it")
