"""Reads the network topology and the load of running EC2 instances."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws
from gpuyard.aws.metrics import PERIOD, Load, read_series

_TOPOLOGY_BATCH = 100
_LOAD_METRICS = (("CPUUtilization", "Maximum"), ("NetworkIn", "Sum"), ("NetworkOut", "Sum"))


@dataclass(frozen=True)
class Instances:
    """The client of EC2's instance topology and instance metrics."""

    aws: Aws

    def topology(self, nodes: Sequence[str]) -> dict[str, list[str]] | None:
        """Returns each instance's network nodes, or None on an error: a job without them is only somewhat slower."""
        paths: dict[str, list[str]] = {}
        try:
            for start in range(0, len(nodes), _TOPOLOGY_BATCH):
                batch = nodes[start : start + _TOPOLOGY_BATCH]
                for page in self.aws.ec2.get_paginator("describe_instance_topology").paginate(InstanceIds=batch):
                    paths |= {each["InstanceId"]: each["NetworkNodes"] for each in page["Instances"]}
        except ClientError as error:
            logging.getLogger(__name__).debug("no topology: %s", error)
            return None
        return paths

    def loads(self, instance_type: str, nodes: Sequence[str], start: float, end: float) -> dict[str, dict[float, Load]]:
        """Returns each node's load in every period for which EC2 has both CPU and network metrics."""
        types: list[Any] = [instance_type]
        vcpus = self.aws.ec2.describe_instance_types(InstanceTypes=types)["InstanceTypes"][0]["VCpuInfo"][
            "DefaultVCpus"
        ]
        wanted = [
            ("AWS/EC2", name, "InstanceId", node, statistic) for node in nodes for name, statistic in _LOAD_METRICS
        ]
        series, loads = iter(read_series(self.aws, wanted, start, end)), {}
        for node in nodes:
            cpu, received, sent = next(series), next(series), next(series)
            loads[node] = {
                at: Load(cpu[at] / 100 * vcpus, (received[at] + sent[at]) / PERIOD / 2**20)
                for at in cpu.keys() & received.keys() & sent.keys()
            }
        return loads
