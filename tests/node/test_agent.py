"""The real agent, as its user data starts it."""

import datetime
import json
import time

import pytest

from gpuyard.state.records import PoolNotice, StopRequest
from gpuyard.util.names import GPU_METRICS
from tests.support.accounts import make_table
from tests.support.commands import eventually
from tests.support.templates import sample


@pytest.fixture
def running(node):
    node.environment["GPUYARD_CLOCK"] = f"{time.time()}:20"
    node.boot()
    return node


def test_heartbeats_follow_the_work(running):
    assert running.report_when(lambda report: report.activity == "idle").idle_seconds is None
    running.control("load", "97")
    assert running.report_when(lambda report: report.activity == "active").why == "GPU at 97%"
    running.control("load", "0")
    assert running.report_when(lambda report: report.activity == "idle").idle_seconds >= 60


def test_a_heartbeat_has_each_gpus_load_for_as_long_as_it_can_be_read(running):
    running.control("load", "97")
    report = running.report_when(lambda report: 97 in report.gpu_percent)
    assert (report.gpu_percent, report.gpu_memory_mib) == ([97] * 8, [70000] * 8)
    running.control("hang/nvidia-smi")
    assert running.report_when(lambda report: report.activity == "unknown").gpu_percent == []


def test_the_metrics_are_the_ones_on_the_dashboard(running):
    running.control("load", "50")
    now = datetime.datetime.now(datetime.UTC)
    span = {
        "StartTime": now - datetime.timedelta(hours=1),
        "EndTime": now + datetime.timedelta(hours=1),
        "Period": 7200,
    }
    widgets = json.loads(sample("p5-pretrain")["compute"].one("CloudWatch::Dashboard")["DashboardBody"])["widgets"]

    def highest(widget):
        namespace, name, cluster_key, _, pool_key, pool, _ = widget["properties"]["metrics"][0]
        dimensions = [{"Name": cluster_key, "Value": running.name}, {"Name": pool_key, "Value": pool}]
        points = running.aws.cloudwatch.get_metric_statistics(
            Namespace=namespace, MetricName=name, Dimensions=dimensions, Statistics=["Maximum"], **span
        )
        return max((point["Maximum"] for point in points["Datapoints"]), default=None)

    assert eventually(lambda: [highest(widget) for widget in widgets[: len(GPU_METRICS)]] == [50, 70000, 55, 370])


def test_a_hanging_nvidia_smi_is_unknown_and_heartbeats_go_on(running):
    hang = running.control("hang/nvidia-smi")
    first = running.report_when(lambda report: report.activity == "unknown" and report.status == "ready")
    running.report_when(lambda report: report.at > first.at and "nvidia-smi did not answer" in report.why)
    hang.unlink()
    assert running.report_when(lambda report: report.activity != "unknown").idle_seconds is not None


def test_work_during_an_outage_is_told_afterwards(running):
    running.aws.dynamodb.delete_table(TableName=running.table.name)
    running.control("load", "97")
    eventually(lambda: "heartbeat failed" in running.console)
    time.sleep(1)
    running.control("load", "0")
    make_table(running.aws, running.table.name)
    assert running.report_when(lambda report: report.idle_seconds is not None).why == "GPU at 97%"


def test_a_stop_request_is_shown_and_answered_only_when_the_work_is_saved(running):
    terminal = running.machine.root / "dev/pts/0"
    terminal.touch()
    (marker := running.machine.root / "run/gpuyard/saving/checkpoint").touch()
    running.table.put(
        PoolNotice("main", StopRequest("stop-1", 2e9, "parked manually"), {"cap/80": "80% is spent\x1b[2J"})
    )
    eventually(lambda: "Save your work" in terminal.read_text())
    assert json.loads((running.machine.root / "run/gpuyard/stop").read_text())["deadline"] == 2e9
    asked_at = running.report().at
    assert running.report_when(lambda report: report.at > asked_at + 90).stopped_for is None
    marker.unlink()
    running.report_when(lambda report: report.stopped_for == "stop-1")
    assert "sync " in running.calls
    assert (terminal.read_text().count("80% is spent"), "\x1b" in terminal.read_text()) == (1, False)
    running.table.put(PoolNotice("main"))
    running.report_when(lambda report: report.stopped_for is None)
    assert not (running.machine.root / "run/gpuyard/stop").exists()


def test_a_restart_is_not_taken_for_idleness(running):
    assert running.restart().why == "the agent has only just restarted"


def test_restarts_long_after_any_work_do_not_start_the_idle_clock_again(running):
    stored = running.machine.root / "run/gpuyard/gaps-count-until"
    eventually(stored.exists)
    running.machine.switch_off()
    # As if the boot had been three hours earlier.
    stored.write_text(str(float(stored.read_text()) - 3 * 3600))
    assert running.restart().idle_seconds is None


def test_a_node_that_failed_for_a_missing_gpu_holds_up_no_stop(node):
    node.control("gpus", "NVIDIA H100\n" * 7)
    assert node.boot().status == "failed"
    node.table.put(PoolNotice("main", StopRequest("stop-1", 2e9, "parked manually")))
    assert node.report_when(lambda report: report.stopped_for == "stop-1").activity == "unknown"
