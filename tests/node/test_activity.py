"""The real sensors and tracker, on a stand-in machine's files."""

import os
import pty
import time
from pathlib import Path

import pytest

from gpuyard.node.accelerators.nvidia import NvidiaGpus
from gpuyard.node.activity import ActivityTracker
from gpuyard.node.sensors import Sensors
from gpuyard.node.system import System
from gpuyard.sandbox.machine import Machine
from tests.support.commands import eventually


class Watched:
    def __init__(self, root):
        self.root, self.now = root, 0
        self.tracker = ActivityTracker(Sensors(System(root)), NvidiaGpus(System(root), device_count=8), 0)
        (root / "run/gpuyard/saving").mkdir(parents=True)
        (root / "dev/pts/0").touch()
        self.after(0)

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def after(self, seconds, **options):
        for _ in range(max(seconds // 30, 1)):
            self.now += min(seconds, 30)
            self.tracker.sample(self.now, **options)
        return self.tracker.verdict(self.now)


@pytest.fixture
def watched(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    machine.build(gpu="H100", gpus=8, efa_devices=1, file_systems=tmp_path, run_setup=False)
    monkeypatch.setenv("GPUYARD_ROOT", str(tmp_path))
    monkeypatch.setenv("PATH", f"{machine.controls}/bin:{os.environ['PATH']}")
    return Watched(tmp_path)


def net(name, received):
    return f"Inter-|\n face |\n ens5: 0{' 0' * 15}\n{name}:{received}{' 0' * 15}\n"


SIGNS = [
    (lambda w: w.write("sandbox/load", "40"), "GPU at 40%"),
    (lambda w: w.write("proc/stat", "cpu  9000 0 0 576000 0 0 0 0\n"), "CPU at 1.5 cores"),
    (lambda w: w.write("proc/net/dev", net("ens6", 30 * 2**20)), "network at 0.5 MiB/s"),
    (
        lambda w: w.write("sys/class/infiniband/rdmap79s0/ports/1/hw_counters/rx_bytes", str(60 * 2**20)),
        "network at 1.0 MiB/s",
    ),
    (lambda w: w.write("proc/diskstats", f"259 0 nvme0n1 0 0 0 0 0 0 {300 * 2048} 0 0 0 0\n"), "disk at 5.0 MiB/s"),
    (lambda w: w.write("run/gpuyard/saving/step-9", ""), "saving step-9"),
    (lambda w: os.utime(w.root / "dev/pts/0", (time.time() + 9, 0)), "typing in a shell"),
    (lambda w: w.write("dev/pts/1", ""), "typing in a shell"),
    (lambda w: w.write("run/gpuyard/connections/opened", ""), "a new SSH connection"),
    (lambda w: w.write("run/gpuyard/connections/40000", ""), "use of a forwarded port"),
]


@pytest.mark.parametrize(("sign", "why"), SIGNS)
def test_real_work_is_activity(watched, sign, why):
    sign(watched)
    verdict = watched.after(30)
    assert (verdict.activity, verdict.why, verdict.idle_seconds) == ("active", why, 0)


@pytest.mark.parametrize(
    "sign",
    [
        pytest.param(lambda w: None, id="a notebook that holds 70 GB on each GPU"),
        pytest.param(
            lambda w: w.write("proc/stat", "cpu  600 0 0 576000 90000 0 0 90000\n"), id="daemons, iowait and steal"
        ),
        pytest.param(lambda w: w.write("proc/net/dev", net("    lo", 2**40)), id="loopback"),
        pytest.param(
            lambda w: os.utime(w.root / "dev/pts/0", ns=((w.root / "dev/pts/0").stat().st_atime_ns, 5)),
            id="watch's output",
        ),
        pytest.param(
            lambda w: (w.write("run/gpuyard/saving/x", ""), os.utime(w.root / "run/gpuyard/saving/x", (0, 0))),
            id="a forgotten marker",
        ),
    ],
)
def test_what_merely_exists_is_not(watched, sign):
    sign(watched)
    verdict = watched.after(30)
    assert (verdict.activity, verdict.idle_seconds) == ("idle", None)


def with_connection(watched, received):
    """Makes `ss` list one connection, from port 40000, in the form that iproute2 6.1 prints."""
    line = f"0 0 127.0.0.1:22 127.0.0.1:40000 cubic rto:204 bytes_sent:{2**30} bytes_received:{received} segs_out:9"
    watched.write("sandbox/bin/ss", f"#!/bin/sh\necho {line}")


@pytest.mark.parametrize(
    ("marker", "kib_per_minute", "activity"),
    [
        pytest.param("opened", 0, "idle", id="an open connection"),
        pytest.param("opened", 40, "idle", id="keep-alives and polling"),
        pytest.param("opened", 120, "active", id="editing"),
        pytest.param("40000", 1000, "idle", id="a forward, which reports its own use"),
    ],
)
def test_a_connection_counts_by_what_it_brings(watched, marker, kib_per_minute, activity):
    watched.write(f"run/gpuyard/connections/{marker}", "")
    for half_minutes in range(8):
        with_connection(watched, 5_000_000 + half_minutes * kib_per_minute * 512)
        verdict = watched.after(30)
    assert verdict.activity == activity
    assert verdict.quiet_seconds == watched.now, "a person's input would make a park wait"
    assert activity == "idle" or verdict.why == "SSH input at 2.0 KiB/s"


def test_ss_is_needed_only_once_someone_has_connected(watched):
    watched.write("sandbox/fail/ss", "not found")
    assert watched.after(120).activity == "idle"
    watched.write("run/gpuyard/connections/opened", "")
    assert watched.after(120).activity == "unknown"


def test_gpuyards_own_cpu_time_does_not_count(watched, monkeypatch):
    own = os.times()
    monkeypatch.setattr(
        os, "times", lambda: os.times_result((own.user, own.system, own.children_user + 90, own.children_system, 0))
    )
    watched.write("proc/stat", "cpu  9000 0 0 0\n")
    assert watched.after(30).activity == "idle"


def test_the_load_of_booting_and_the_flush_after_it_do_not_count(watched):
    watched.write("proc/stat", "cpu  900000 0 0 0\n")
    watched.after(30, booting=True)
    watched.write("proc/diskstats", f"259 0 nvme0n1 0 0 0 0 0 0 {2**30} 0 0 0 0\n")
    assert watched.after(180).idle_seconds is None
    watched.write("proc/stat", "cpu  990000 0 0 0\n")
    assert watched.after(30).activity == "active"


@pytest.mark.parametrize(
    "fault",
    [
        lambda w: w.write("sandbox/fail/nvidia-smi", "Unable to determine the device handle"),
        lambda w: w.write("sandbox/gpus", "H100\n" * 7),
        lambda w: w.write("sandbox/bin/nvidia-smi", "#!/bin/sh\nyes '[N/A], 0, 30, 70' | head -8"),
        lambda w: w.write("proc/stat", "garbage"),
        lambda w: (w.root / "proc/diskstats").unlink(),
        lambda w: w.write("proc/net/dev", ""),
    ],
)
def test_a_sensor_that_cannot_be_read_is_unknown_and_never_idle(watched, fault):
    fault(watched)
    verdict = watched.after(120)
    assert (verdict.activity, verdict.quiet_seconds) == ("unknown", None)
    assert "cannot be read" in verdict.why


@pytest.mark.parametrize(("gap", "idle_seconds"), [(30, None), (300, 0)])
def test_only_a_long_blind_spell_starts_the_idle_clock_again(watched, gap, idle_seconds):
    watched.write("proc/stat", "garbage")
    watched.after(gap)
    watched.write("proc/stat", "cpu  0 0 0 0\n")
    assert watched.after(30).idle_seconds == idle_seconds


def test_a_sampler_that_is_stuck_is_unknown(watched):
    assert watched.tracker.verdict(watched.now + 120).activity == "unknown"


@pytest.mark.skipif(not Path("/proc/net/dev").exists(), reason="needs Linux")
def test_the_sensors_read_a_real_kernel():
    sensors = Sensors(System(Path("/")))
    assert sensors.cpu_seconds() > -60
    keyboard, shell = pty.openpty()
    name = Path(os.ttyname(shell))
    os.utime(name, (0, 0))
    os.write(shell, b"output\n")
    assert sensors.last_keystrokes()[name.name] == 0
    os.write(keyboard, b"ls\n")
    os.read(shell, 9)
    assert eventually(lambda: sensors.last_keystrokes()[name.name] > 0)


def test_a_daemons_short_burst_does_not_count(watched):
    watched.after(120)
    watched.write("proc/diskstats", f"259 0 nvme0n1 0 0 0 0 0 0 {20 * 2048} 0 0 0 0\n")
    watched.write("proc/stat", "cpu  1000 0 0 0\n")
    assert watched.after(5).idle_seconds is None


@pytest.mark.parametrize("trouble", ["fail", "hang"])
@pytest.mark.parametrize(("sign", "why"), [SIGNS[1], SIGNS[5]], ids=["cpu", "saving"])
def test_the_other_sensors_go_on_while_nvidia_smi_does_not(watched, monkeypatch, trouble, sign, why):
    monkeypatch.setattr("gpuyard.node.accelerators.nvidia._SAMPLE_TIMEOUT_SECONDS", 0.1)
    watched.write(f"sandbox/{trouble}/nvidia-smi", "")
    assert watched.after(120).activity == "unknown"
    sign(watched)
    verdict = watched.after(30)
    assert (verdict.activity, verdict.why, verdict.idle_seconds) == ("active", why, 0)


def test_a_sensor_that_comes_and_goes_restarts_the_idle_clock_only_for_two_hours_after_real_work(watched):
    def idle_seconds_after_a_gap():
        watched.write("sandbox/fail/nvidia-smi", "Unknown Error")
        watched.after(5)
        watched.now += 25 * 60
        (watched.root / "sandbox/fail/nvidia-smi").unlink()
        return watched.after(5).idle_seconds

    assert [idle_seconds_after_a_gap() for _ in range(6)] == [0, 0, 0, 0, 1510, 3020]
    watched.write("sandbox/load", "40")
    watched.after(5)
    watched.write("sandbox/load", "0")
    assert idle_seconds_after_a_gap() == 0
