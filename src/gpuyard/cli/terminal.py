"""The terminal through which the workflows in `gpuyard.operations` talk to the user."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpuyard.cli.output import confirm, say
from gpuyard.cli.reports.plan import checks_table, plan_text, price_text
from gpuyard.profile import Profile

if TYPE_CHECKING:
    from gpuyard.operations.deploy_plan import Plan
    from gpuyard.operations.preflight.result import Check


@dataclass(frozen=True)
class Terminal:
    """Implements `operations.user.User` with standard input and standard error."""

    assumes_yes: bool

    def say(self, message: str) -> None:
        say(message)

    def confirm(self, question: str) -> None:
        confirm(question, yes=self.assumes_yes)

    def show_price(self, profile: Profile) -> None:
        say(price_text(profile))

    def show_checks(self, checks: Sequence[Check]) -> None:
        say(checks_table(checks))

    def show_plan(self, profile: Profile, plan: Plan) -> None:
        say(f"\n{plan_text(profile, plan)}\n")
