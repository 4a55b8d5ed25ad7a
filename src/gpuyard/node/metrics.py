"""Turns the accelerator's readings into CloudWatch metrics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpuyard.node.accelerators.interface import DeviceReading
from gpuyard.node.config import NodeConfig
from gpuyard.util.names import GPU_METRICS


def metric_data(config: NodeConfig, instance_id: str, readings: Sequence[DeviceReading]) -> list[Any]:
    """Returns the `MetricData` for PutMetricData: statistics of the readings for the pool and for the node.

    There is no series for each device, because every series is billed. The maximum still shows a hot device.
    """
    pool = [{"Name": "Cluster", "Value": config.cluster}, {"Name": "Pool", "Value": config.pool}]
    columns = zip(*((each.utilization, each.memory_mib, each.celsius, each.watts) for each in readings), strict=True)
    data = []
    for name, column in zip(GPU_METRICS, columns, strict=False):
        if values := [value for value in column if value is not None]:
            summary = {"SampleCount": len(values), "Sum": sum(values), "Minimum": min(values), "Maximum": max(values)}
            for dimensions in (pool, [*pool, {"Name": "Instance", "Value": instance_id}]):
                data.append({"MetricName": name, "Dimensions": dimensions, "StatisticValues": summary})
    return data
