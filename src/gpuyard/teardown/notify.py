"""Who has been told what: the notice on a pool's terminals, and the record of the alerts that were sent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpuyard.state.records import CLUSTER, PoolNotice, PoolState, SentAlerts
from gpuyard.state.table import Records
from gpuyard.teardown.alerts import Alert


def update_notice(records: Records, state: PoolState, alerts: Sequence[Alert], nodes: int) -> None:
    theirs = (alert for alert in alerts if alert.pool in (None, state.name) and state.mode != "parked")
    earlier = records.get_if_readable(PoolNotice, state.name) or PoolNotice(state.name)
    messages = {alert.key: earlier.messages.get(alert.key) or alert.text for alert in theirs}
    if (notice := replace(earlier, stop=state.stop, messages=messages, nodes=nodes)) != earlier:
        records.save(notice)


class Ledger:
    """The record of the alerts that were sent and whose events still last, or could not be checked."""

    def __init__(
        self, records: Records, alerts: Sequence[Alert], unchecked_prefixes: Sequence[str], now: float
    ) -> None:
        self._records, self._now = records, now
        self._earlier = records.get_if_readable(SentAlerts, CLUSTER) or SentAlerts(CLUSTER)
        lasting = {alert.key for alert in alerts}
        self._keys = {key for key in self._earlier.keys if key in lasting or key.startswith(tuple(unchecked_prefixes))}
        # The first release does not record when it sent an alert, which tells its keys from those written here.
        sent_by_first_release = set(self._earlier.keys) - set(self._earlier.sent_at)
        self._keys |= {alert.key for alert in alerts if alert.first_release_key in sent_by_first_release}
        # The interval of an alert that it sent counts from now.
        self._sent_at = {alert.key: now for alert in alerts if alert.repeat_after and alert.key in self._keys}
        self._sent_at |= {key: at for key, at in self._earlier.sent_at.items() if key in self._keys}
        self._first_release_keys = {alert.key: alert.first_release_key for alert in alerts if alert.first_release_key}

    def is_due(self, alert: Alert) -> bool:
        if alert.key not in self._keys:
            return True
        return alert.repeat_after is not None and self._now >= self._sent_at[alert.key] + alert.repeat_after

    def note_sent(self, alert: Alert) -> None:
        self._keys.add(alert.key)
        if alert.repeat_after:
            self._sent_at[alert.key] = self._now

    def save(self) -> None:
        # So that the first release's Lambda does not send again what has been sent here.
        aliases = {alias: self._sent_at[key] for key, alias in self._first_release_keys.items() if key in self._sent_at}
        sent = replace(self._earlier, keys=sorted(self._keys | set(aliases)), sent_at=self._sent_at | aliases)
        if sent != self._earlier:
            self._records.save(sent)
