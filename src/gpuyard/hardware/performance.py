"""The speed of the GPUs and of the nodes' networks, according to the manufacturers' data sheets."""

from __future__ import annotations

from dataclasses import dataclass

from gpuyard.hardware.catalog import InstanceType


@dataclass(frozen=True)
class GpuSheet:
    """One GPU model's peak BF16 speed, without sparsity, and its power draw."""

    teraflops: float
    watts: float


GPUS = {
    "A10G": GpuSheet(70, 300),
    "L4": GpuSheet(121, 72),
    "L40S": GpuSheet(362, 350),
    "A100": GpuSheet(312, 400),
    "H100": GpuSheet(989, 700),
    "H200": GpuSheet(989, 700),
    "B200": GpuSheet(2250, 1000),
    "B300": GpuSheet(2250, 1100),
}
_G_GBPS = {"8xlarge": 25, "12xlarge": 40, "16xlarge": 25, "24xlarge": 50, "48xlarge": 100}
_GBPS = {
    **{f"{family}.{size}": gbps for family in ("g5", "g6") for size, gbps in _G_GBPS.items()},
    **{"g6e.8xlarge": 25, "g6e.12xlarge": 100, "g6e.16xlarge": 35, "g6e.24xlarge": 200, "g6e.48xlarge": 400},
    **{"p4d.24xlarge": 400, "p4de.24xlarge": 400, "p5.4xlarge": 100, "p6-b300.48xlarge": 6400},
    **{f"{family}.48xlarge": 3200 for family in ("p5", "p5e", "p5en", "p6-b200")},
}


def efa_gbps(hardware: InstanceType) -> float | None:
    """Returns a node's EFA bandwidth in Gbit/s, or None for a type without EFA."""
    return _GBPS.get(hardware.name)
