"""Tells a person's work over an SSH connection from the connection's own polling."""

from __future__ import annotations

import itertools
from collections import deque
from dataclasses import dataclass, field

from gpuyard.util.durations import MINUTE

_REMEMBERED_MINUTES = 60
# A slow poll can fall into two minutes in a row. One that reaches three is in any two, and so in the quietest two.
_RAISED_MINUTES = 3
_RAISED_FACTOR, _RAISED_MARGIN_BYTES = 1.5, 2048


@dataclass
class SshInput:
    """What one SSH connection has brought to the node, minute by minute.

    The connection is encrypted, and no fixed rate fits: an idle JupyterLab sends more than typing in VS Code does. But
    polling never pauses and a person does, so work is a lasting rise above the connection's quietest two minutes in a
    row. An average would not do, because steady work becomes the average. What the node sends back is ignored, since
    any poll can have a large answer. docs/connecting.md has the measurements.
    """

    # When the current minute began, and the connection's total at that time.
    since: float
    total: int
    _minutes: deque[float] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_MINUTES))

    def shows_work(self, now: float, total: int) -> bool:
        """Takes a sample of the connection's total, and returns whether it ends a minute that shows work."""
        if now - self.since < MINUTE:
            return False
        self._minutes.append((total - self.total) * MINUTE / (now - self.since))
        self.since, self.total = now, total
        if len(self._minutes) <= _RAISED_MINUTES:
            return False
        polling = min(map(max, itertools.pairwise(self._minutes)))
        return min(list(self._minutes)[-_RAISED_MINUTES:]) > _RAISED_FACTOR * polling + _RAISED_MARGIN_BYTES
