"""Decides from the sensors' readings whether the node is at work."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from gpuyard.node.sensors import Gpu, Sensors
from gpuyard.node.system import NodeError
from gpuyard.util.durations import HOUR, MINUTE
from gpuyard.util.thresholds import CPU_CORES, NETWORK_MIB_PER_SECOND

SAMPLE_SECONDS = 5

_MIB = 1024 * 1024
GPU_PERCENT = 3
DISK_MIB_PER_SECOND = 1
# The bursts of system daemons come every few minutes, and each would start the idle clock again.
_AVERAGED_OVER = MINUTE

# Work has pauses, so a node is active for this long after the last sign of it.
_ACTIVE_FOR = MINUTE
# One failed reading is no reason to start the idle clock again; a longer gap could have hidden work.
_HARMLESS_GAP = MINUTE
# But only this soon after real work or the boot. Otherwise a sensor that comes and goes, or an agent that keeps
# crashing, would keep an idle pool up for ever.
_GAPS_COUNT_FOR = 2 * HOUR
# A new node goes on flushing what its boot wrote, which would let each spot replacement reset the pool's idle clock.
_SETTLING = 2 * MINUTE
_GPU_REST_AFTER_FAILURES = 3
_GPU_REST = 2 * MINUTE


@dataclass(frozen=True)
class Verdict:
    activity: Literal["active", "idle", "unknown"]
    why: str
    idle_seconds: float | None
    # For how long nothing but typing has gone on. None while that is not known.
    quiet_seconds: float | None = None


@dataclass
class ActivityTracker:
    """Times are from a monotonic clock."""

    sensors: Sensors
    expected_gpus: int
    quiet_from: float
    gpus: list[Gpu] = field(default_factory=list)
    # Until then, a gap in the readings is taken to have hidden work. The agent keeps it through its restarts.
    gaps_count_until: float | None = None
    _worked_at: float | None = None
    _typed_at: float | None = None
    _why: str = ""
    _settled_at: float = 0
    _sampled_at: float | None = None
    _problem: str | None = None
    _problem_since: float = 0
    _counters: dict[str, deque[tuple[float, float]]] = field(default_factory=dict)
    _keystrokes: dict[str, float] | None = None
    _gpu_failures: int = 0
    _gpu_failed_at: float = 0
    _gpu_problem: str = ""

    def assume_work(self, now: float, why: str) -> None:
        self._worked_at, self._why = now, why
        self.gaps_count_until = now + _GAPS_COUNT_FOR

    def note_gap(self, now: float, why: str) -> None:
        """Counts the end of a time without readings as work, if there was real work not long before."""
        if self.gaps_count_until is None or now < self.gaps_count_until:
            self._worked_at, self._why = now, why

    def sample(self, now: float, *, booting: bool = False) -> None:
        """While the node boots, the load is gpuyard's own, and only typing counts."""
        if booting or self.gaps_count_until is None:
            self.gaps_count_until = now + _GAPS_COUNT_FOR
        if booting:
            self._settled_at = now + _SETTLING
        probes: dict[str, Callable[[float], str | None]] = {"the terminals": self._typing}
        if now < self._settled_at:
            self._counters.clear()
        else:
            probes |= {
                "the disks": lambda now: self._rate(
                    "disk", self.sensors.disk_bytes() / _MIB, now, DISK_MIB_PER_SECOND, "MiB/s"
                ),
                "the network": lambda now: self._rate(
                    "network", self.sensors.network_bytes() / _MIB, now, NETWORK_MIB_PER_SECOND, "MiB/s"
                ),
                "the CPU": lambda now: self._rate("CPU", self.sensors.cpu_seconds(), now, CPU_CORES, "cores"),
            }
        if not booting:
            probes |= {"the pending saves": self._saving, "the GPUs": self._gpu_work}
        problem = None
        for name, probe in probes.items():
            try:
                if work := probe(now):
                    self.assume_work(now, work)
            except (NodeError, OSError, ValueError, IndexError) as error:
                problem = f"{name} cannot be read: {error}"
        blind_since = self._problem_since if self._problem else self._sampled_at
        if not problem and blind_since is not None and now - blind_since > _HARMLESS_GAP and self._worked_at != now:
            self.note_gap(now, "a sensor has only just come back")
        if problem and not self._problem:
            self._problem_since = now
        self._problem, self._sampled_at = problem, now

    def verdict(self, now: float) -> Verdict:
        last = max((at for at in (self._worked_at, self._typed_at) if at is not None), default=None)
        idle_seconds = None if last is None else now - last
        why = "typing in a shell" if last is not None and last != self._worked_at else self._why
        stuck = self._sampled_at is None or now - self._sampled_at > _HARMLESS_GAP
        problem = self._problem or ("its sensors do not answer" if stuck else None)
        quiet_seconds = None if problem else now - max(self._worked_at or self.quiet_from, self.quiet_from)
        if idle_seconds is not None and idle_seconds < _ACTIVE_FOR:
            return Verdict("active", why, idle_seconds, quiet_seconds)
        return (
            Verdict("unknown", problem, idle_seconds) if problem else Verdict("idle", why, idle_seconds, quiet_seconds)
        )

    def _typing(self, now: float) -> None:
        before, self._keystrokes = self._keystrokes, self.sensors.last_keystrokes()
        if before is not None and any(before.get(name) != at for name, at in self._keystrokes.items()):
            self._typed_at = now

    def _saving(self, now: float) -> str | None:
        pending = self.sensors.pending_saves()
        return f"saving {pending[0][:60]}" if pending else None

    def _rate(self, name: str, total: float, now: float, threshold: float, unit: str) -> str | None:
        samples = self._counters.setdefault(name, deque())
        samples.append((now, total))
        while len(samples) > 1 and now - samples[1][0] >= _AVERAGED_OVER:
            samples.popleft()
        rate = (total - samples[0][1]) / max(now - samples[0][0], _AVERAGED_OVER)
        return f"{name} at {rate:.1f} {unit}" if rate >= threshold else None

    def _gpu_work(self, now: float) -> str | None:
        self.gpus = []
        # An nvidia-smi that hangs in the driver cannot be killed, so asking again and again would pile them up.
        if self._gpu_failures >= _GPU_REST_AFTER_FAILURES and now - self._gpu_failed_at < _GPU_REST:
            raise NodeError(self._gpu_problem)
        try:
            self.gpus = self.sensors.gpus()
        except NodeError as error:
            self._gpu_failures, self._gpu_failed_at, self._gpu_problem = self._gpu_failures + 1, now, str(error)
            raise
        self._gpu_failures = 0
        busiest = max((gpu.utilization for gpu in self.gpus), default=0)
        if busiest < GPU_PERCENT and len(self.gpus) < self.expected_gpus:
            raise NodeError(f"only {len(self.gpus)} of {self.expected_gpus} report their load")
        return f"GPU at {busiest:.0f}%" if busiest >= GPU_PERCENT else None
