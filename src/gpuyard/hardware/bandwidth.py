"""Published all-reduce results, measured as the bus bandwidth that nccl-tests reports."""

from __future__ import annotations

from dataclasses import dataclass

_GIB = 1024**3


@dataclass(frozen=True)
class Published:
    """One published all-reduce result, with the conditions under which it was measured."""

    gb_per_second: float
    # More nodes or a smaller message give a lower bandwidth, so a comparison must use the same values.
    nodes: int
    message_bytes: int
    source: str


_SAMPLES = "aws-samples/awsome-distributed-training"
_P5 = Published(444, 2, 2 * _GIB, _SAMPLES)
_P5_ALIKE = Published(444, 2, 2 * _GIB, f"{_SAMPLES}, for p5, whose network is as fast")
PUBLISHED = {
    "p4d.24xlarge": Published(76, 2, _GIB, "the Deep Learning AMI guide"),
    "p4de.24xlarge": Published(78, 2, 2 * _GIB, _SAMPLES),
    "p5.48xlarge": _P5,
    "p5e.48xlarge": _P5_ALIKE,
    "p5en.48xlarge": _P5_ALIKE,
    "p6-b200.48xlarge": Published(367, 4, _GIB, _SAMPLES),
    "p6-b300.48xlarge": Published(654, 2, 16 * _GIB, _SAMPLES),
}
