"""GPU metrics for CloudWatch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpuyard.node.config import NodeConfig
from gpuyard.node.sensors import Gpu
from gpuyard.util.names import GPU_METRICS


def metric_data(config: NodeConfig, instance_id: str, readings: Sequence[Gpu]) -> list[Any]:
    """For the pool and for the node. Not for each GPU, since every series is billed; the maximum shows a hot one."""
    pool = [{"Name": "Cluster", "Value": config.cluster}, {"Name": "Pool", "Value": config.pool}]
    columns = zip(*((gpu.utilization, gpu.memory_mib, gpu.celsius, gpu.watts) for gpu in readings), strict=True)
    data = []
    for name, column in zip(GPU_METRICS, columns, strict=False):
        if values := [value for value in column if value is not None]:
            summary = {"SampleCount": len(values), "Sum": sum(values), "Minimum": min(values), "Maximum": max(values)}
            for dimensions in (pool, [*pool, {"Name": "Instance", "Value": instance_id}]):
                data.append({"MetricName": name, "Dimensions": dimensions, "StatisticValues": summary})
    return data
