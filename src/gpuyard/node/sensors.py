"""What the node is doing, read from nvidia-smi and the kernel's counters."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpuyard.node.system import NodeError, System
from gpuyard.util.durations import MINUTE

# A file here says that a save or an upload is pending. It counts while it is touched now and then, so that one
# which a crash left behind cannot keep the cluster up.
SAVING_FOLDER = "/run/gpuyard/saving"
_SAVING_COUNTS_FOR = 15 * MINUTE

_GPU_FIELDS = "utilization.gpu,memory.used,temperature.gpu,power.draw"
_GPU_TIMEOUT_SECONDS = 10
_WHOLE_DISK = re.compile(r"nvme\d+n\d+|xvd[a-z]+|sd[a-z]+")
_INSIDE_THE_NODE = ("lo", "docker", "veth", "br-")
_SECTOR_BYTES = 512


@dataclass(frozen=True)
class Gpu:
    utilization: float
    # None where the GPU does not say.
    memory_mib: float | None
    celsius: float | None
    watts: float | None


def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(r"\d+(\.\d+)?", text) else None


@dataclass(frozen=True)
class Sensors:
    """Each reading raises if it cannot be taken. Those in the plural only ever grow."""

    system: System
    # What the agent has itself exchanged with the state table. A large pool's leader reads enough to look like work.
    own_bytes: Callable[[], float] = lambda: 0

    def gpus(self) -> list[Gpu]:
        query = (f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader,nounits")
        rows = [
            line.split(", ")
            for line in self.system.run("nvidia-smi", *query, timeout=_GPU_TIMEOUT_SECONDS).splitlines()
        ]
        numbers = [[_number(cell.strip()) for cell in row] for row in rows if len(row) == 4]
        return [Gpu(used, memory, celsius, watts) for used, memory, celsius, watts in numbers if used is not None]

    def cpu_seconds(self) -> float:
        """Without waiting for disks or the hypervisor, and without gpuyard's own checks."""
        user, nice, kernel = self.system.path("/proc/stat").read_text().split(None, 4)[1:4]
        own = os.times()
        ticks = int(user) + int(nice) + int(kernel)
        return ticks / os.sysconf("SC_CLK_TCK") - (own.user + own.system + own.children_user + own.children_system)

    def network_bytes(self) -> float:
        rows = (
            line.replace(":", " ").split() for line in self.system.path("/proc/net/dev").read_text().splitlines()[2:]
        )
        counts = [int(row[1]) + int(row[9]) for row in rows if not row[0].startswith(_INSIDE_THE_NODE)]
        if not counts:
            raise NodeError("the kernel lists no network interface")
        # EFA's traffic, Lustre's among it, passes the kernel's interfaces by.
        fabric = self.system.path("/sys/class/infiniband").glob("*/ports/1/hw_counters/[rt]x_bytes")
        return sum(counts) + sum(int(counter.read_text()) for counter in fabric) - self.own_bytes()

    def disk_bytes(self) -> float:
        rows = (line.split() for line in self.system.path("/proc/diskstats").read_text().splitlines())
        sectors = [int(row[5]) + int(row[9]) for row in rows if _WHOLE_DISK.fullmatch(row[2])]
        if not sectors:
            raise NodeError("the kernel lists no disk")
        return sum(sectors) * _SECTOR_BYTES

    def last_keystrokes(self) -> dict[str, float]:
        """By terminal. Input moves a terminal's access time; output, such as that of `watch`, does not."""
        times = {}
        for terminal in self.system.path("/dev/pts").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if terminal.name.isdigit():
                    times[terminal.name] = terminal.stat().st_atime
        return times

    def pending_saves(self) -> list[str]:
        pending = []
        for marker in self.system.path(SAVING_FOLDER).glob("*"):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - marker.stat().st_mtime < _SAVING_COUNTS_FOR:
                    pending.append(marker.name)
        return pending
