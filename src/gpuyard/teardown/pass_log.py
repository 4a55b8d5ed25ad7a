"""Collects the errors and the alerts of one teardown pass."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpuyard.state.table import UnreadableRecordError
from gpuyard.teardown.alerts import Alert, Alerts


@dataclass
class PassLog:
    """What a pass has to tell people once it has acted."""

    texts: Alerts
    errors: list[str] = field(default_factory=list)
    # The events that are going on at present, whether or not they have been sent before.
    alerts: list[Alert] = field(default_factory=list)
    # The key prefixes of events that could not be checked. They may only seem to be over, and must not be sent again.
    unchecked_prefixes: list[str] = field(default_factory=list)

    def add_error(self, subject: str, error: Exception, alert_prefix: str = "release/") -> None:
        """Records an error with a subject, whose alerts have keys with this prefix. Any error holds up a release."""
        logging.getLogger(__name__).debug("cannot handle %s", subject, exc_info=error)
        self.errors.append(f"{subject}: {error or repr(error)}")
        self.unchecked_prefixes += [alert_prefix, "release/"]
        if isinstance(error, UnreadableRecordError):
            self.alerts.append(self.texts.of_damage(subject, str(error), alert_prefix))

    @contextlib.contextmanager
    def isolating(self, subject: str, alert_prefix: str = "release/") -> Iterator[None]:
        """Records an error in the block and carries on, so that one subject's failure leaves the others handled."""
        try:
            yield
        except Exception as error:
            self.add_error(subject, error, alert_prefix)
