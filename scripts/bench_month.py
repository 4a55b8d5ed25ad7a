"""Replays one month of an 8 x p5 cluster under three policies, with the real activity tracker and the real passes."""

import sys
from dataclasses import dataclass, replace
from itertools import pairwise

from gpuyard.aws.metrics import PERIOD
from gpuyard.hardware.prices import price
from gpuyard.node.accelerators.interface import DeviceReading
from gpuyard.node.activity import ActivityTracker
from gpuyard.profile import Teardown
from gpuyard.util.durations import DAY, HOUR, MINUTE
from tests.support.simulation import MONDAY, World

NODES = 8
NODE_USD = price("ec2", "p5.48xlarge", "us-east-1").usd
DAYS = 30
BOOT = 10 * MINUTE


@dataclass(frozen=True)
class Phase:
    start: float
    end: float
    gpu_percent: float = 0
    cpu_cores: float = 0
    typing: bool = False
    is_run: bool = True


def at(day, hour):
    """Day 0 is a Monday."""
    return day * DAY + hour * HOUR


def training(start, end):
    return Phase(start, end, gpu_percent=95, cpu_cores=60)


def phases():
    """In four weeks: working days that end with a run, a long run, a crash, and slow data loading."""
    yield training(at(7, 10), at(11, 16))
    # It was to run through the weekend, and crashes on Friday night.
    yield training(at(18, 16), at(18, 23))
    for day in (day for day in range(DAYS) if day % 7 < 5 and not 7 <= day <= 11):
        yield Phase(at(day, 9), at(day, 10), typing=True, is_run=False)
        if day % 7 == 2:
            yield Phase(at(day, 10), at(day, 11.5), cpu_cores=12)
        yield training(at(day, 11.5 if day % 7 == 2 else 10), at(day, 16 if day == 18 else 21))


PHASES = sorted(phases(), key=lambda phase: phase.start)
# Nothing that the nodes send gets through: once in the middle of the long run, and once as a run ends.
OUTAGES = ((at(9, 2), at(9, 5)), (at(22, 20), at(22, 23)))
NOTHING = Phase(0, 0, is_run=False)


def minutes():
    """Each minute with its phase, whether monitoring is out, and whether someone wants the cluster soon."""
    starts = {phase.start - BOOT for phase in PHASES} | {phase.start for phase in PHASES}
    for moment in range(0, DAYS * DAY, MINUTE):
        phase = next((phase for phase in PHASES if phase.start <= moment < phase.end), NOTHING)
        yield phase, any(start <= moment < end for start, end in OUTAGES), moment in starts


class ScriptedSensors:
    """Stands in for both the sensors and the accelerator of a node."""

    device_name, device_count = "GPU", 8

    def __init__(self):
        self.phase, self.cpu, self.keystroke = NOTHING, 0, 0

    def advance(self, phase):
        self.phase = phase
        self.cpu += (phase.cpu_cores + 0.1) * MINUTE
        self.keystroke += phase.typing

    def sample(self):
        return [DeviceReading(self.phase.gpu_percent, 70_000, 50, 300)] * self.device_count

    def cpu_seconds(self):
        return self.cpu

    def last_keystrokes(self):
        return {"0": self.keystroke}

    def connection_markers(self):
        return {}

    def pending_saves(self):
        return []

    network_bytes = disk_bytes = staticmethod(lambda: 0)


class Gpuyard(World):
    def __init__(self):
        super().__init__(Teardown().policy("demo"))
        self.pool = self.add_pool(nodes=NODES, node_usd=NODE_USD, boot_seconds=BOOT - MINUTE)
        self.sensors = ScriptedSensors()
        self.tracker = ActivityTracker(self.sensors, accelerator=self.sensors, quiet_from=MONDAY)

    def report_of(self, pool, node):
        verdict = self.tracker.verdict(self.time)
        return replace(super().report_of(pool, node), activity=verdict.activity, idle_seconds=verdict.idle_seconds)

    def step(self, phase, outage, wanted):
        if wanted and not self.pool.desired:
            self.heartbeats.clear()
            self.ask("up", {"main": NODES})
        self.sensors.advance(phase)
        self.tracker.sample(self.time + MINUTE)
        for node in self.pool.nodes:
            node.silent = outage
            if phase.cpu_cores:
                # EC2 measures this from outside the node, and teardown asks for it once an outage has lasted.
                node.busy_periods.add(self.time // PERIOD * PERIOD)
        self.minutes(1)
        return bool(self.pool.desired)


class NoTeardown:
    def step(self, phase, outage, wanted):
        return True


class GpuAlarm:
    """Stops the cluster after 30 minutes under 5%. Missing data does not count against it."""

    up, low_for = True, 0

    def step(self, phase, outage, wanted):
        if wanted and not self.up:
            self.up, self.low_for = True, 0
        self.low_for = self.low_for + 1 if phase.gpu_percent < 5 and not outage else 0
        self.up = self.up and self.low_for < 30
        return self.up


def replay(policy):
    history = [(phase, policy.step(phase, outage, wanted)) for phase, outage, wanted in minutes()]
    idle_usd = sum(up and phase is NOTHING for phase, up in history) * NODES * NODE_USD / 60
    stopped_in = [phase for (_, was_up), (phase, up) in pairwise(history) if was_up and not up and phase is not NOTHING]
    return idle_usd, sum(phase.is_run for phase in stopped_in), sum(not phase.is_run for phase in stopped_in)


def main():
    print(f"A simulated month of {NODES} x p5.48xlarge")
    print(f"  {'':<30} {'idle dollars':>12}  runs wrongly stopped  shells cut off")
    results = {}
    for name, policy in (("gpuyard", Gpuyard), ("no teardown", NoTeardown), ("GPU under 5% for 30 minutes", GpuAlarm)):
        idle_usd, runs, shells = results[name] = replay(policy())
        print(f"  {name:<30} {f'${idle_usd:,.0f}':>12}  {runs:>20}  {shells:>14}")
    return 0 if results["gpuyard"][1:] == (0, 0) else 1


if __name__ == "__main__":
    sys.exit(main())
