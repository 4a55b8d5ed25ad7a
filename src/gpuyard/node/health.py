"""Whether a node that has booted is still fit for a job. A fault is for good: the node is to be replaced."""

from __future__ import annotations

import re
import threading
from dataclasses import dataclass

from gpuyard.node import lustre, xids
from gpuyard.node.checks import efa_devices
from gpuyard.node.config import NodeConfig
from gpuyard.node.system import CommandError, HungError, System
from gpuyard.util.clock import Clock
from gpuyard.util.durations import MINUTE
from gpuyard.util.names import LUSTRE_MOUNT_POINT

# A GPU that needs a reset says so in place of its temperature, and may answer [N/A] for the rest.
_GPU_QUERY = (
    "--query-gpu=index,ecc.errors.uncorrected.volatile.total,temperature.gpu",
    "--format=csv,noheader,nounits",
)
_PAUSE_SECONDS = 10
_DEVICE_GRACE = 2 * MINUTE
# A client that the file system has evicted gets errors until it has reconnected by itself.
_LUSTRE_GRACE = 5 * MINUTE


@dataclass(frozen=True)
class _Symptom:
    text: str
    # For how many seconds it must last to be a fault. Zero for what never passes by itself.
    grace: float = 0


class Health:
    def __init__(self, config: NodeConfig, system: System, clock: Clock) -> None:
        self._config, self._system, self._clock = config, system, clock
        self._lock = threading.Lock()
        self.fault: str | None = None

    def condemn(self, fault: str) -> None:
        self.fault = self.fault or fault

    def check(self) -> str | None:
        """Returns the node's fault, or None once every probe passes.

        While a symptom may still pass, this keeps probing. So no attempt starts, and none is wasted, on a node that
        is about to recover or to be replaced.
        """
        # The kernel's log first: it answers even when the driver hangs, and names the cause.
        probes = (self._xid, self._efa, self._gpus, self._lustre)
        failing_since: dict[str, float] = {}
        with self._lock:
            while self.fault is None:
                for probe in probes:
                    symptom, now = probe(), self._clock.monotonic()
                    if symptom is None:
                        failing_since.pop(probe.__name__, None)
                    elif now - failing_since.setdefault(probe.__name__, now) >= symptom.grace:
                        self.condemn(symptom.text)
                        return self.fault
                if not failing_since:
                    break
                self._clock.sleep(_PAUSE_SECONDS)
        return self.fault

    def _xid(self) -> _Symptom | None:
        try:
            kernel_log = self._system.run("dmesg")
        except CommandError:
            return None
        if fatal := xids.fatal_xid(kernel_log):
            return _Symptom(fatal)
        draining = xids.draining_xid(kernel_log)
        return _Symptom(draining, _DEVICE_GRACE) if draining else None

    def _efa(self) -> _Symptom | None:
        found, expected = len(efa_devices(self._system)), self._config.efa_devices
        return _Symptom(f"it has {found} of {expected} EFA devices", _DEVICE_GRACE) if found < expected else None

    def _gpus(self) -> _Symptom | None:
        try:
            listing = self._system.run("nvidia-smi", *_GPU_QUERY)
        except CommandError as error:
            return _Symptom(f"its GPUs cannot be read: {error}", _DEVICE_GRACE)
        rows = re.findall(r"^(\d+), (.+)$", listing, re.MULTILINE)
        for index, values in rows:
            if "GPU requires reset" in values:
                return _Symptom(f"GPU {index} requires a reset")
            # The first value is the count of errors. A GPU without ECC answers [N/A].
            if re.match("[1-9]", values):
                return _Symptom(f"GPU {index} has uncorrectable ECC errors")
        if len(rows) < self._config.gpus:
            return _Symptom(f"it has {len(rows)} of {self._config.gpus} GPUs", _DEVICE_GRACE)
        return None

    def _lustre(self) -> _Symptom | None:
        if not self._config.lustre_parameter:
            return None
        if not lustre.is_mounted(self._system):
            return _Symptom(f"Lustre is no longer mounted at {LUSTRE_MOUNT_POINT}")
        try:
            # It takes a stat of the folder, in a process that can be abandoned.
            self._system.run("mountpoint", self._system.path(LUSTRE_MOUNT_POINT), timeout=20)
        except HungError:
            # The file system is busy or under maintenance, and another node would fare no better.
            return None
        except CommandError as error:
            return _Symptom(f"Lustre keeps answering with errors: {error}", _LUSTRE_GRACE)
        return None
