"""Writes the notice for a pool's nodes, and keeps the record of which alerts have been sent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpuyard.state.records import CLUSTER, PoolNotice, PoolState, SentAlerts
from gpuyard.state.table import Records
from gpuyard.teardown.alerts import Alert


def update_notice(records: Records, state: PoolState, alerts: Sequence[Alert], nodes: int) -> None:
    """Saves the pool's stop request and the alerts for its terminals, if they have changed."""
    for_pool = (alert for alert in alerts if alert.pool in (None, state.name) and state.mode != "parked")
    earlier = records.get_if_readable(PoolNotice, state.name) or PoolNotice(state.name)
    messages = {alert.key: earlier.messages.get(alert.key) or alert.text for alert in for_pool}
    if (notice := replace(earlier, stop=state.stop, messages=messages, nodes=nodes)) != earlier:
        records.save(notice)


class AlertHistory:
    """The alerts that have been sent. One is forgotten when its event is known to be over."""

    def __init__(
        self, records: Records, alerts: Sequence[Alert], unchecked_prefixes: Sequence[str], now: float
    ) -> None:
        self._records, self._now = records, now
        self._earlier = records.get_if_readable(SentAlerts, CLUSTER) or SentAlerts(CLUSTER)
        lasting = {alert.key for alert in alerts}
        self._keys = {key for key in self._earlier.keys if key in lasting or key.startswith(tuple(unchecked_prefixes))}
        self._keys |= {alert.key for alert in alerts if self._was_sent_by_older_code(alert)}
        # The repeat interval of an alert that the first release sent counts from now.
        self._sent_at = {alert.key: now for alert in alerts if alert.repeat_after and alert.key in self._keys}
        self._sent_at |= {key: at for key, at in self._earlier.sent_at.items() if key in self._keys}
        self._first_release_keys = {alert.key: alert.first_release_key for alert in alerts if alert.first_release_key}

    def _was_sent_by_older_code(self, alert: Alert) -> bool:
        """Whether the first release's key stands alone. This code stores it only beside a key of its own."""
        prefix = alert.key.rpartition("/")[0]
        return [key for key in self._earlier.keys if key.startswith(prefix)] == [alert.first_release_key]

    def is_due(self, alert: Alert) -> bool:
        """Whether the alert has never been sent, or is due to be repeated."""
        if alert.key not in self._keys:
            return True
        return alert.repeat_after is not None and self._now >= self._sent_at[alert.key] + alert.repeat_after

    def note_sent(self, alert: Alert) -> None:
        self._keys.add(alert.key)
        if alert.repeat_after:
            self._sent_at[alert.key] = self._now

    def save(self) -> None:
        # Also store the first release's keys, so that its Lambda does not send these alerts again.
        aliases = {alias: self._sent_at[key] for key, alias in self._first_release_keys.items() if key in self._sent_at}
        sent = replace(self._earlier, keys=sorted(self._keys | set(aliases)), sent_at=self._sent_at | aliases)
        if sent != self._earlier:
            self._records.save(sent)
