"""Samples the node's activity, sends its heartbeats and metrics, and answers what the cluster asks of it."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpuyard.aws.clients import Aws
from gpuyard.node.activity import SAMPLE_SECONDS, ActivityTracker
from gpuyard.node.boot import SETUP_STEP
from gpuyard.node.config import NodeConfig
from gpuyard.node.metrics import metric_data
from gpuyard.node.repeat import repeat
from gpuyard.node.sensors import SAVING_FOLDER, Gpu, Sensors
from gpuyard.node.system import System
from gpuyard.state.records import HEARTBEAT_SECONDS, NodeReport, PoolNotice, StopRequest
from gpuyard.state.table import StateTable
from gpuyard.util import codec
from gpuyard.util.clock import Clock, time_text
from gpuyard.util.durations import DAY, MINUTE
from gpuyard.util.names import METRIC_NAMESPACE

# Exists while the node is asked to stop, and holds the request as JSON.
STOP_FILE = "/run/gpuyard/stop"
# Holds the tracker's `gaps_count_until`. The monotonic clock, like /run, lasts until the next reboot.
_GAPS_FILE = "/run/gpuyard/gaps-count-until"
# No work for this long, and the node takes its work to be saved.
_QUIET_SECONDS = 30
_REPORT_KEPT_FOR = 3 * DAY
# What TLS and TCP add, and a call's headers with a role's session token.
_WIRE_FACTOR, _HEADER_BYTES = 1.05, 2500


class Agent:
    """Each task has a thread of its own, so that a hung GPU or an unreachable service holds up none of the others."""

    def __init__(self, config: NodeConfig, instance_id: str, system: System, clock: Clock) -> None:
        self.config, self.system, self.clock = config, system, clock
        self.aws = Aws(config.region)
        self.table = StateTable(self.aws, config.table)
        self.table_bytes = 0.0
        self.aws.dynamodb.meta.events.register("before-send", self._count_request)
        self.aws.dynamodb.meta.events.register("after-call", self._count_answer)
        # Set by the boot as it goes.
        self.boot_report = NodeReport(instance_id, config.pool, "booting", 0)
        self.tracker = ActivityTracker(Sensors(system, lambda: self.table_bytes), config.gpus, clock.monotonic())
        with contextlib.suppress(FileNotFoundError):
            self.tracker.gaps_count_until = float(system.path(_GAPS_FILE).read_text())
        self._stored_gaps_until = 0.0
        self._beat_now = threading.Event()
        self._readings: deque[Gpu] = deque(maxlen=config.gpus * MINUTE // SAMPLE_SECONDS)
        self._shown: set[str] = set()
        self._synced_for: str | None = None
        self.stop: StopRequest | None = None
        # Set while a job's ranks run here, or have left files that are not yet safe.
        self.has_unsaved_work = False

    def start(self) -> None:
        folder = self.system.path(SAVING_FOLDER)
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o1777)
        self._repeat(self._sample, SAMPLE_SECONDS)
        self._repeat(self._heartbeat, HEARTBEAT_SECONDS, self._beat_now)
        self._repeat(self._follow_notice, HEARTBEAT_SECONDS)
        self._repeat(self._publish_metrics, MINUTE)

    def _count_request(self, request: Any, **_: object) -> None:
        self.table_bytes += len(request.body or "") * _WIRE_FACTOR + _HEADER_BYTES

    def _count_answer(self, http_response: Any, **_: object) -> None:
        self.table_bytes += len(http_response.content) * _WIRE_FACTOR

    def set_boot_report(self, report: NodeReport) -> None:
        self.boot_report = report
        self._beat_now.set()

    def _repeat(self, step: Callable[[], None], seconds: float, early: threading.Event | None = None) -> None:
        repeat(step, lambda: seconds / self.clock.pace, early)

    def _sample(self) -> None:
        before = self.tracker.verdict(self.clock.monotonic()).activity
        self.tracker.sample(self.clock.monotonic(), booting=self.boot_report.status == "booting")
        self._readings.extend(self.tracker.gpus)
        # At once, since work that begins just before an idle pool's time is up must be heard of in time.
        if self.tracker.verdict(self.clock.monotonic()).activity != before:
            self._beat_now.set()
        if (until := self.tracker.gaps_count_until) and until > self._stored_gaps_until + 10 * MINUTE:
            self.system.write(_GAPS_FILE, str(until))
            self._stored_gaps_until = until

    def _is_quiet(self) -> bool:
        if self.has_unsaved_work:
            return False
        verdict = self.tracker.verdict(self.clock.monotonic())
        if self.boot_report.status != "ready":
            # Its GPUs may never be readable, and it was given no work.
            return verdict.activity != "active"
        return verdict.quiet_seconds is not None and verdict.quiet_seconds >= _QUIET_SECONDS

    def _heartbeat(self) -> None:
        verdict, boot, now = self.tracker.verdict(self.clock.monotonic()), self.boot_report, self.clock.now()
        in_setup = boot.status == "booting" and boot.detail == SETUP_STEP and verdict.activity != "active"
        report = replace(
            boot,
            at=now,
            activity="setup" if in_setup else verdict.activity,
            why=verdict.why,
            idle_seconds=verdict.idle_seconds,
            stopped_for=self._synced_for if self._is_quiet() else None,
        )
        self.table.put(report, expires_at=now + _REPORT_KEPT_FOR)

    def _follow_notice(self) -> None:
        pool = self.config.pool
        notice = self.table.get(PoolNotice, pool) or PoolNotice(pool)
        messages = dict(notice.messages)
        if notice.stop != self.stop:
            self.stop, self._synced_for = notice.stop, None
            self.system.path(STOP_FILE).unlink(missing_ok=True)
            if notice.stop:
                self.system.write(STOP_FILE, codec.encode(notice.stop))
                # So that a script which watches the file has the time to begin its save.
                self.tracker.quiet_from = self.clock.monotonic()
        if notice.stop and not any("/stopping/" in key for key in messages):
            messages[notice.stop.id] = (
                f"Save your work: this node stops by {time_text(notice.stop.deadline)}, {notice.stop.reason}."
            )
        for key in (key for key in messages if key not in self._shown):
            self._show(messages[key])
        self._shown = set(messages)
        if notice.stop and not self._is_quiet():
            self._synced_for = None
        elif notice.stop and self._synced_for != notice.stop.id:
            self.system.run("sync", timeout=5 * MINUTE)
            self._synced_for = notice.stop.id
            self._beat_now.set()

    def _show(self, message: str) -> None:
        """To each terminal itself: `wall` reaches only those in utmp, where Session Manager's shells are not."""
        print(message, file=sys.stderr, flush=True)
        lines = ("".join(c for c in line if c.isprintable()) for line in f"gpuyard: {message}".split("\n"))
        text = "".join(f"\r\n{line}" for line in lines) + "\r\n"
        for terminal in self.system.path("/dev/pts").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                # Without blocking, or a terminal that is stopped with Ctrl-S would stop this thread too.
                descriptor = os.open(terminal, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK)
                try:
                    os.write(descriptor, text.encode())
                finally:
                    os.close(descriptor)

    def _publish_metrics(self) -> None:
        readings = [self._readings.popleft() for _ in range(len(self._readings))]
        if data := metric_data(self.config, self.boot_report.name, readings):
            self.aws.cloudwatch.put_metric_data(Namespace=METRIC_NAMESPACE, MetricData=data)
