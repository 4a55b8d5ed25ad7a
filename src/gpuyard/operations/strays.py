"""What else in a region is costing money for nothing. Only ever reads."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpuyard.aws.clients import Aws
from gpuyard.aws.metrics import PERIOD, read_series
from gpuyard.hardware.prices import price
from gpuyard.hardware.unit_prices import lustre_price
from gpuyard.util.durations import DAY, HOUR
from gpuyard.util.names import CLUSTER_TAG
from gpuyard.util.thresholds import CPU_CORES, NETWORK_MIB_PER_SECOND

# Auto Scaling takes it off a node that is detached, which no pass looks after any more.
_GROUP_TAG = "aws:autoscaling:groupName"
# The latest two of twelve may not be there yet.
_POINTS_IN_AN_HOUR = 10


@dataclass(frozen=True)
class Stray:
    kind: str
    id: str
    name: str
    description: str
    verdict: str
    hourly_usd: float | None


def _tags(resource: Mapping[str, Any]) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in resource.get("Tags", [])}


def stray_instances(aws: Aws, clusters: Collection[str], now: float) -> Iterator[Stray]:
    """EC2 has no GPU metric, so these are judged by CPU and network, which a training job keeps busy too."""
    running = aws.ec2.get_paginator("describe_instances").paginate(
        Filters=[{"Name": "instance-state-name", "Values": ["running"]}]
    )
    instances = [
        each
        for each in running.search("Reservations[].Instances[]")
        if not (_tags(each).get(CLUSTER_TAG) in clusters and _GROUP_TAG in _tags(each))
    ]
    if not instances:
        return
    described = aws.ec2.get_paginator("describe_instance_types").paginate(
        Filters=[{"Name": "instance-type", "Values": sorted({each["InstanceType"] for each in instances})}]
    )
    vcpus = dict(described.search("InstanceTypes[?GpuInfo].[InstanceType, VCpuInfo.DefaultVCpus]"))
    instances = [each for each in instances if each["InstanceType"] in vcpus]
    metrics = (("CPUUtilization", "Average"), ("NetworkIn", "Sum"), ("NetworkOut", "Sum"))
    wanted = [("AWS/EC2", name, "InstanceId", each["InstanceId"], stat) for each in instances for name, stat in metrics]
    series = (list(points.values()) for points in read_series(aws, wanted, now - HOUR, now))
    for instance in instances:
        cpu, received, sent, instance_type = next(series), next(series), next(series), instance["InstanceType"]
        cores = max(cpu, default=0) / 100 * vcpus[instance_type]
        mib_per_second = (max(received, default=0) + max(sent, default=0)) / PERIOD / 2**20
        if cores >= CPU_CORES or mib_per_second >= NETWORK_MIB_PER_SECOND:
            continue
        measured = min(len(cpu), len(received), len(sent)) >= _POINTS_IN_AN_HOUR
        verdict = "CPU and network idle for an hour" if measured else "unknown: too few metrics"
        market = {"spot": "spot_median", "capacity-block": "capacity_block"}.get(
            instance.get("InstanceLifecycle"), "on_demand"
        )
        each = price("ec2", instance_type, aws.region, market)
        yield Stray(
            "instance",
            instance["InstanceId"],
            _tags(instance).get("Name", ""),
            instance_type,
            verdict,
            each.usd if each else None,
        )


def stray_file_systems(aws: Aws, in_use: Collection[str], unsure: Collection[str], now: float) -> Iterator[Stray]:
    """`in_use` are the clusters' own file systems, and `unsure` the clusters of which that is not known."""
    found = aws.fsx.get_paginator("describe_file_systems").paginate().search("FileSystems[?FileSystemType == 'LUSTRE']")
    others = [
        each for each in found if each["FileSystemId"] not in in_use and _tags(each).get(CLUSTER_TAG) not in unsure
    ]
    wanted = [
        ("AWS/FSx", name, "FileSystemId", each["FileSystemId"], "Sum")
        for each in others
        for name in ("DataReadBytes", "DataWriteBytes")
    ]
    series = (list(points.values()) for points in read_series(aws, wanted, now - DAY, now))
    for file_system in others:
        traffic, tags, lustre = next(series) + next(series), _tags(file_system), file_system["LustreConfiguration"]
        if any(traffic):
            continue
        verdict = "not read or written for a day" if traffic else "unknown: no metrics"
        if CLUSTER_TAG in tags:
            verdict = f"left behind by the cluster {tags[CLUSTER_TAG]}"
        gib = file_system.get("StorageCapacity", 0)
        usd = lustre_price(lustre.get("DeploymentType", ""), lustre.get("PerUnitStorageThroughput"), gib, aws.region)
        yield Stray(
            "file-system", file_system["FileSystemId"], tags.get("Name", ""), f"{gib} GiB of Lustre", verdict, usd
        )
