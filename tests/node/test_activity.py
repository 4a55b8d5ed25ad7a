"""The real sensors and tracker, on a stand-in machine's files."""

import collections
import itertools
import os
import pty
import time
from pathlib import Path

import pytest

from gpuyard.node.accelerators.nvidia import NvidiaGpus
from gpuyard.node.activity import ActivityTracker
from gpuyard.node.sensors import Sensors
from gpuyard.node.ssh_input import SshInput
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


# The KiB that real programs sent in successive minutes. docs/connecting.md says how they were measured.
IDLE_VS_CODE, EDITING = [7.7, 7.0, 6.3, 6.4, 6.4, 6.3, 6.2], [25.0, 16.4, 44.3]
IDLE_JUPYTER = [55.3, 60.5, 55.2, 55.3, 49.0, 55.2, 55.3]


@pytest.mark.parametrize(("marker", "why"), [("opened", "work over SSH"), ("40000", "use of a forwarded port")])
def test_editing_counts_as_input_unless_the_connection_is_a_forward_that_reports_for_itself(watched, marker, why):
    watched.write(f"run/gpuyard/connections/{marker}", "")
    for kib in itertools.accumulate([5000, *IDLE_VS_CODE, *EDITING]):
        with_connection(watched, int(kib * 1024))
        verdict = watched.after(60)
    assert (verdict.activity, verdict.why) == ("active" if marker == "opened" else "idle", why)
    assert verdict.quiet_seconds == watched.now, "a person's input would make a park wait"


def minutes_of_work(kib_in_each_minute):
    connection, totals = SshInput(0, 0), itertools.accumulate(kib_in_each_minute)
    return [minute for minute, kib in enumerate(totals, 1) if connection.shows_work(minute * 60, int(kib * 1024))]


@pytest.mark.parametrize("usual", [[0], [0.1], IDLE_VS_CODE, IDLE_JUPYTER, [1000]])
@pytest.mark.parametrize("period", [10, 30, 45, 61, 70, 80, 89, 100, 120, 300, 3600])
def test_polling_of_any_size_and_period_is_not_work(usual, period):
    polls = collections.Counter(second // 60 for second in range(0, 600 * 60, period))
    assert minutes_of_work(usual[minute % len(usual)] + 50 * polls[minute] for minute in range(600)) == []


def test_a_tab_that_is_opened_later_and_forgotten_counts_for_an_hour_at_most():
    assert minutes_of_work([6.3] * 100 + IDLE_JUPYTER * 50) == list(range(103, 159))


@pytest.mark.parametrize("minutes_between_pauses", [6, 15, 24])
def test_editing_all_day_from_the_first_minute_never_looks_idle_for_half_an_hour(minutes_between_pauses):
    day = ((EDITING * (minutes_between_pauses // 3) + IDLE_VS_CODE[:2]) * 60)[:480]
    worked = minutes_of_work(day + IDLE_VS_CODE * 20)
    assert max(later - earlier for earlier, later in itertools.pairwise([0, *worked, len(day)])) < 30
    assert worked[-1] <= len(day)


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
