"""Reads CloudWatch metrics, and checks whether EC2's metrics show an unreadable node to be idle."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from gpuyard.aws.clients import Aws
from gpuyard.util.thresholds import CPU_CORES, NETWORK_MIB_PER_SECOND

# EC2's basic monitoring has a point every five minutes, and the latest two may not be there yet.
PERIOD = 300
_DELAY = 2 * PERIOD
_QUERIES_PER_CALL = 500

# The namespace, the metric, a dimension, its value, and the statistic.
Query = tuple[str, str, str, str, str]


@dataclass(frozen=True)
class Load:
    """An instance's load in one period."""

    cores: float
    mib_per_second: float


def read_series(aws: Aws, wanted: Sequence[Query], start: float, end: float) -> list[dict[float, float]]:
    """Returns each query's values by the start of their periods. A query with a partial result gets no values."""
    points: list[dict[float, float]] = [{} for _ in wanted]
    complete: dict[int, bool] = {}
    queries: list[Any] = [
        {
            "Id": f"q{index}",
            "MetricStat": {
                "Metric": {"Namespace": namespace, "MetricName": metric, "Dimensions": [{"Name": key, "Value": value}]},
                "Period": PERIOD,
                "Stat": statistic,
            },
        }
        for index, (namespace, metric, key, value, statistic) in enumerate(wanted)
    ]
    for first in range(0, len(queries), _QUERIES_PER_CALL):
        pages = aws.cloudwatch.get_paginator("get_metric_data").paginate(
            MetricDataQueries=queries[first : first + _QUERIES_PER_CALL],
            StartTime=datetime.fromtimestamp(start, timezone.utc),
            EndTime=datetime.fromtimestamp(end, timezone.utc),
        )
        for result in pages.search("MetricDataResults[]"):
            index = int(result["Id"][1:])
            points[index].update(zip((at.timestamp() for at in result["Timestamps"]), result["Values"], strict=True))
            complete[index] = result["StatusCode"] == "Complete"
    return [series if complete.get(index) else {} for index, series in enumerate(points)]


def required_periods(length: float, now: float) -> range:
    """Returns the starts of the periods that cover this duration, up to the last that EC2 must have published."""
    end = int((now - _DELAY) // PERIOD * PERIOD)
    return range(end - math.ceil(length / PERIOD) * PERIOD, end, PERIOD)


def doubt_of_idleness(loads: Mapping[str, Mapping[float, Load]], periods: range) -> str | None:
    """Returns why these nodes may not have been idle in all of `periods`, or None if they were.

    Load in a later period counts too, if EC2 has already published it.
    """
    for node, by_period in loads.items():
        if (cores := max((load.cores for load in by_period.values()), default=0)) >= CPU_CORES:
            return f"EC2 shows {node} using {cores:.1f} cores"
        if (rate := max((load.mib_per_second for load in by_period.values()), default=0)) >= NETWORK_MIB_PER_SECOND:
            return f"EC2 shows {node} moving {rate:.1f} MiB/s"
        if any(at not in by_period for at in periods):
            return f"EC2's metrics of {node} have a gap"
    return None
