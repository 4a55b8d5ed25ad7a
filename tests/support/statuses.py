"""Reports of a large, troubled cluster, and a real terminal to show them on."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import termios
import time
from dataclasses import replace

from gpuyard.jobs.status import JobStatus, SafeCheckpoint
from gpuyard.operations import status_report as report
from gpuyard.util.clock import iso_time
from tests.support.commands import hearing_signals

NOW = 1_800_000_000
# A cluster's name can be no longer.
LONG_NAME = "llama-405b-pretraining-second-attempt-v2"
REPAIR = f"`gpuyard release {LONG_NAME} --region ap-southeast-2`"


def job(name="llama-405b-stage-2", **changes):
    usual = JobStatus(
        id=f"{name}-20270115-050000-a1b2",
        name=name,
        on="ec2",
        pool="main",
        state="running",
        reason="",
        nodes=64,
        attempts=1,
        command=["train.py"],
        checkpoints=f"s3://bucket/runs/checkpoints/{name}/",
        submitted_at=iso_time(NOW - 3 * 3600),
        owner="researcher-a@example.com",
    )
    return replace(usual, **changes)


def node(index, percents=(97,) * 8, **changes):
    gpus = [report.GpuStatus(percent, 71_000) for percent in percents]
    usual = report.NodeStatus(f"i-{index:017x}", "ready", activity="active", why="GPU at 97%", gpus=gpus)
    return replace(usual, **changes)


def busy_cluster(name=LONG_NAME, **changes):
    """64 p5 nodes, of which the last three need a look, with a job, a queue and a problem."""
    nodes = [
        *(node(index) for index in range(61)),
        node(61, (97, 96, 3, 97, 95, 97, 60, 97)),
        node(62, warnings=["Lustre is mounted over TCP, because setting up EFA for it has failed: no such device"]),
        node(63, (), status="failed", detail="only 7 of 8 GPUs are visible; Xid 79", activity="idle", why=""),
    ]
    pool = report.PoolStatus(
        name="main",
        state="running",
        instance_type="p5.48xlarge",
        purchase="capacity-block",
        nodes=64,
        desired=64,
        ready=63,
        reason="",
        hold_until=None,
        decision=report.LastDecision(
            "keep", 6, "63 of its 64 nodes are working, and a job is running", iso_time(NOW - 20)
        ),
        next_action=report.NextAction("park", "cap", iso_time(NOW + 40 * 3600)),
        instances=nodes,
        job=job(attempts=3, cost_usd=10_567.68, checkpoint=SafeCheckpoint("step-128000", iso_time(NOW - 600), 10**12)),
        queue=[job(f"ablation-{place}", state="waiting", place=place, nodes=8) for place in range(1, 8)],
        gpu_memory_mib=81_920,
    )
    usual = report.ClusterStatus(
        name=name,
        region="ap-southeast-2",
        state="running",
        pools=[pool],
        checkpoints=f"s3://{name[:28]}-bucket83908e77-1a2b3c4d5e6f/{name}/",
        file_system_id="fs-0123456789abcdef0",
        spend=report.SpendStatus("2027-01", 358_960.12, 3_523.94, 500_000, 3_523.94),
        problems=[f"the last release: 3 files have not been exported to S3. Fix the cause and run {REPAIR}"],
    )
    return replace(usual, **changes)


class OnTerminal:
    """Runs a command on a pseudo-terminal, and collects what it writes."""

    def __init__(self, *command, columns=80, rows=24, **environment):
        self._screen, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        kept = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "COLUMNS", "LINES")}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        self.process = subprocess.Popen(
            hearing_signals(*command), env=kept | {"TERM": "xterm"} | environment, **streams
        )
        os.close(terminal)
        self._written = b""

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def read(self, until=None):
        """Returns what is written from now until these words, or else until the command ends."""
        # The limit is on the whole wait, because a live view goes on writing for as long as it runs.
        deadline = time.monotonic() + 120
        while until is None or until.encode() not in self._written:
            left = deadline - time.monotonic()
            has_written = left > 0 and select.select([self._screen], [], [], left)[0]
            assert has_written, f"it wrote no more than: {self._written[-4000:]!r}"
            try:
                chunk = os.read(self._screen, 65536)
            except OSError:
                chunk = b""
            if not chunk:
                assert until is None, f"it ended after: {self._written!r}"
                break
            self._written += chunk
        end = self._written.index(until.encode()) + len(until.encode()) if until else len(self._written)
        text, self._written = self._written[:end], self._written[end:]
        return text.decode().replace("\r\n", "\n")
