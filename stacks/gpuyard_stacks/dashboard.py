"""The cluster's CloudWatch dashboard."""

from __future__ import annotations

import json

from aws_cdk import Stack
from aws_cdk import aws_cloudwatch as cloudwatch

from gpuyard.profile import Profile
from gpuyard.util.names import GPU_METRICS, METRIC_NAMESPACE

_TITLES = ("GPU utilisation, %", "GPU memory used, MiB", "GPU temperature, Celsius", "GPU power, W")
_WIDTH = 24 // len(GPU_METRICS)


def add_dashboard(stack: Stack, profile: Profile) -> None:
    """Adds a dashboard with two rows for each pool: the minimum, average and maximum of its GPUs, and each node."""
    widgets = []
    for pool in profile.compute:
        spread, by_node = [], []
        for metric, title in zip(GPU_METRICS, _TITLES, strict=True):
            series = [METRIC_NAMESPACE, metric, "Cluster", profile.name, "Pool", pool.name]
            statistics = [[*series, {"stat": stat, "label": stat}] for stat in ("Minimum", "Average", "Maximum")]
            spread.append((f"{pool.name}: {title}", statistics))
            schema = f"{{{METRIC_NAMESPACE},Cluster,Instance,Pool}}"
            terms = f'{schema} MetricName="{metric}" Cluster="{profile.name}" Pool="{pool.name}"'
            by_node.append(
                (f"{pool.name} by node: {title}", [[{"id": "nodes", "expression": f"SEARCH('{terms}', 'Average')"}]])
            )
        widgets += [
            {
                "type": "metric",
                "width": _WIDTH,
                "height": 6,
                "properties": {"title": title, "region": profile.region, "period": 60, "metrics": metrics},
            }
            for title, metrics in (*spread, *by_node)
        ]
    # Dashboards are global, so the region is in the name.
    name = f"gpuyard-{profile.name}-{profile.region}"
    cloudwatch.CfnDashboard(stack, "Dashboard", dashboard_name=name, dashboard_body=json.dumps({"widgets": widgets}))
