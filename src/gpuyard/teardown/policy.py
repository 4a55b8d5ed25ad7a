"""A cluster's teardown limits. Durations are in seconds, and None means `never`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from gpuyard.util.durations import HOUR, MINUTE

POLICY_VARIABLE = "GPUYARD_POLICY"
DEFAULT_START_TIMEOUT = 30 * MINUTE


def warning_lead(limit: float | None, longest: float = 10 * MINUTE) -> float:
    """Returns how long before a limit its warning is sent: a third of the limit, and at most `longest`."""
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
        """Returns the end of the span that contains this moment, or None if no span does."""
        zone = ZoneInfo(self.timezone)
        today = datetime.fromtimestamp(moment, zone).date()
        for day in (today, today - timedelta(days=1)):
            if day.weekday() in self.days:
                last_day = day if self.to_minute > self.from_minute else day + timedelta(days=1)
                # Where daylight saving skips or repeats a time, choose the longer span, which keeps the pool.
                start, end = (
                    min(_timestamps(day, self.from_minute, zone)),
                    max(_timestamps(last_day, self.to_minute, zone)),
                )
                if start <= moment < end:
                    return end
        return None

    def first_moment_outside(self, moment: float) -> float | None:
        """Returns the first time from `moment` on that is in no span, or None if the spans cover the entire week."""
        for _ in range(9):
            if (end := self.end_of_span(moment)) is None:
                return moment
            moment = end
        return None


def _timestamps(day: date, minute: int, zone: ZoneInfo) -> list[float]:
    """Returns both timestamps that a local time can mean. They differ only when daylight saving changes."""
    local = datetime.combine(day, time(), zone) + timedelta(minutes=minute)
    return [local.replace(fold=fold).timestamp() for fold in (0, 1)]


@dataclass(frozen=True)
class Policy:
    """The profile's teardown settings and hourly rates, as the teardown Lambda gets them in `POLICY_VARIABLE`."""

    cluster: str
    idle_after: float | None
    start_timeout: float | None
    checkpoint_grace: float
    keep_warm: WarmHours | None = None
    release_after: float | None = None
    max_uptime: float | None = None
    monthly_cap_usd: float | None = None
    dry_run: bool = False
    # The hourly costs other than nodes and Lustre. In order, they apply always, until a release, while a pool has
    # nodes, and for each node of a pool.
    base_hourly_usd: float = 0
    compute_hourly_usd: float = 0
    pool_hourly_usd: dict[str, float] = field(default_factory=dict)
    node_hourly_usd: dict[str, float] = field(default_factory=dict)
    # Whether the cluster was deployed from a profile. A user's own CDK app cannot be released.
    has_stacks: bool = True
    unknown_after: float | None = 2 * HOUR

    def without_rates(self) -> Policy:
        """Returns only what the profile sets, without the rates, which also change with gpuyard's bundled prices."""
        return replace(self, base_hourly_usd=0, compute_hourly_usd=0, pool_hourly_usd={}, node_hourly_usd={})
