"""A cluster's limits. Lengths are in seconds, and None is `never`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from gpuyard.util.durations import HOUR, MINUTE

POLICY_VARIABLE = "GPUYARD_POLICY"
DEFAULT_START_TIMEOUT = 30 * MINUTE


def warning_lead(limit: float | None, longest: float = 10 * MINUTE) -> float:
    return min(longest, (limit or longest * 3) / 3)


@dataclass(frozen=True)
class WarmHours:
    """Local hours in which an idle pool is kept. A span that crosses midnight belongs to the day that it starts on."""

    # Monday is 0.
    days: list[int]
    from_minute: int
    to_minute: int
    timezone: str

    def end_of_span(self, moment: float) -> float | None:
        """When the span that holds this moment ends, or None outside all spans."""
        zone = ZoneInfo(self.timezone)
        today = datetime.fromtimestamp(moment, zone).date()
        for day in (today, today - timedelta(days=1)):
            if day.weekday() in self.days:
                last_day = day if self.to_minute > self.from_minute else day + timedelta(days=1)
                # Where daylight saving skips or repeats a time, the wider reading is the safer one.
                start, end = min(_readings(day, self.from_minute, zone)), max(_readings(last_day, self.to_minute, zone))
                if start <= moment < end:
                    return end
        return None

    def first_moment_outside(self, moment: float) -> float | None:
        """None if the spans join up around the whole week."""
        for _ in range(9):
            if (end := self.end_of_span(moment)) is None:
                return moment
            moment = end
        return None


def _readings(day: date, minute: int, zone: ZoneInfo) -> list[float]:
    local = datetime.combine(day, time(), zone) + timedelta(minutes=minute)
    return [local.replace(fold=fold).timestamp() for fold in (0, 1)]


@dataclass(frozen=True)
class Policy:
    cluster: str
    idle_after: float | None
    start_timeout: float | None
    checkpoint_grace: float
    keep_warm: WarmHours | None = None
    release_after: float | None = None
    max_uptime: float | None = None
    monthly_cap_usd: float | None = None
    dry_run: bool = False
    # What bills beside nodes and Lustre: always, until a release, while a pool has nodes, and for each of those.
    base_hourly_usd: float = 0
    compute_hourly_usd: float = 0
    pool_hourly_usd: dict[str, float] = field(default_factory=dict)
    node_hourly_usd: dict[str, float] = field(default_factory=dict)
    # Whether the cluster has the stacks of a profile, which alone can be released.
    has_stacks: bool = True
    unknown_after: float | None = 2 * HOUR

    def without_rates(self) -> Policy:
        """What the profile itself sets. The rates also change with gpuyard's bundled prices."""
        return replace(self, base_hourly_usd=0, compute_hourly_usd=0, pool_hourly_usd={}, node_hourly_usd={})
