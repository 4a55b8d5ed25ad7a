"""The sizes and limits of FSx for Lustre. Neither CloudFormation's schema nor cfn-lint checks any of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from gpuyard.hardware.validation import ValidationProblem
from gpuyard.util.wording import listing

LustreType = Literal["persistent", "scratch"]

DEPLOYMENT_TYPES: dict[LustreType, str] = {"persistent": "PERSISTENT_2", "scratch": "SCRATCH_2"}
# With EFA, capacity comes in whole storage servers, whose size depends on the tier.
EFA_STEP_GIB = {125: 38400, 250: 19200, 500: 9600, 1000: 4800}
TIERS = tuple(EFA_STEP_GIB)
DEFAULT_TIER = 250
SMALLEST_GIB = 1200
STEP_GIB = 2400
# A file system can have eight data repository associations, and checkpoints and work use two.
MAX_DATASETS = 6
EFA_CONNECTIONS = 1024
MAX_EFA_DEVICES_PER_CLIENT = 8


def lustre_problems(
    kind: LustreType, capacity_gib: int | None, tier: int | None, efa: bool
) -> Iterator[ValidationProblem]:
    """Yields each reason why FSx would reject this file system. A capacity of None is unknown, and is not checked."""
    if kind == "scratch":
        if tier is not None:
            fix = "Remove it, or use type: persistent."
            yield ValidationProblem("throughput_per_tib", f"{tier} cannot be chosen on a scratch file system", fix)
        if efa:
            yield ValidationProblem("efa", "a scratch file system has no EFA", "Remove it, or use type: persistent.")
        efa = False
    elif tier is not None and tier not in TIERS:
        around = [*[t for t in TIERS if t < tier][-1:], *[t for t in TIERS if t > tier][:1]]
        problem = f"{tier} is not a throughput tier; FSx has {listing(TIERS, 'and')} MB/s per TiB"
        yield ValidationProblem("throughput_per_tib", problem, f"Use {listing(around)}.")
        efa = False
    if capacity_gib is not None:
        yield from _capacity_problems(capacity_gib, tier or DEFAULT_TIER, efa)


def _capacity_problems(capacity_gib: int, tier: int, efa: bool) -> Iterator[ValidationProblem]:
    step = EFA_STEP_GIB[tier] if efa else STEP_GIB
    below = capacity_gib // step * step
    legal = [size for size in (below, below + step) if size > 0]
    if below == 0 and not efa:
        legal = [SMALLEST_GIB, step] if capacity_gib >= SMALLEST_GIB else [SMALLEST_GIB]
    if capacity_gib not in legal:
        allowed = f"a multiple of {step} with EFA at {tier} MB/s per TiB" if efa else f"1200 or a multiple of {step}"
        yield ValidationProblem(
            "capacity_gib",
            f"{capacity_gib} is not a size that FSx builds; it must be {allowed}",
            f"Use {listing(legal)}.",
        )
