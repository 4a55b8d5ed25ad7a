"""What a workflow needs from the person who has started it. The CLI implements this for a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from gpuyard.operations.deploy_plan import Plan
from gpuyard.operations.preflight.result import Check
from gpuyard.profile import Profile


class User(Protocol):
    """The person who has run a command."""

    @property
    def assumes_yes(self) -> bool:
        """Whether they have agreed to everything beforehand, with `--yes`."""

    def say(self, message: str) -> None:
        """Shows progress or a warning."""

    def confirm(self, question: str) -> None:
        """Returns if they agree, and raises otherwise."""

    def show_price(self, profile: Profile) -> None:
        """Shows what a profile's nodes and SageMaker instances cost an hour."""

    def show_checks(self, checks: Sequence[Check]) -> None:
        """Shows the results of preflight."""

    def show_plan(self, profile: Profile, plan: Plan) -> None:
        """Shows what a deploy would do and cost."""
