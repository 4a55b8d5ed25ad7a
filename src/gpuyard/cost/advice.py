"""Estimates which nodes a dense transformer fits on, and the time and cost of training it. See `FORMULAS`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from gpuyard.hardware.catalog import InstanceType, catalog
from gpuyard.hardware.performance import GPUS, efa_gbps
from gpuyard.hardware.prices import price
from gpuyard.hardware.purchase import MAX_NODES, block_days

Method = Literal["full", "lora"]

FORMULAS = (
    "Work: 6 x parameters x tokens FLOP, or 4 x with LoRA.",
    "Speed: the GPUs' dense BF16 peak x 40% on P types and 25% on G types, or --mfu. Across nodes no more than the"
    " network allows, which carries 6 bytes a parameter (4 with LoRA) for every 8,192 tokens of a GPU.",
    "Memory: 16 bytes a parameter (AdamW, mixed precision), or 2.16 with LoRA, sharded over the GPUs. Each also holds"
    " two whole layers, the checkpointed activations of 4,096 tokens and 2 GiB, all in 90% of its memory.",
    "Cost: the nodes alone, on demand, or where there is no such price on a Capacity Block of whole days or weeks.",
)
TOKENS_PER_PARAMETER, LORA_TOKENS = 20, 1e9
_FLOP_PER_PARAMETER = {"full": 6, "lora": 4}
_STATE_BYTES = {"full": 16, "lora": 2.16}
_SEQUENCE, _TOKENS_PER_STEP = 4096, 8192
_GIB = 1024**3
_USABLE = 0.9
_WIDTH_PER_LAYER = 128
# With more GPUs than this, sharding alone makes the batch too large and the all-gathers too slow.
_MOST_GPUS_WITHOUT_TENSOR_PARALLELISM = 512


@dataclass(frozen=True)
class Task:
    """A training run to find nodes for. `mfu` is the fraction of the GPUs' peak speed that the run achieves."""

    parameters: float
    tokens: float
    method: Method
    deadline_hours: float
    region: str
    mfu: float | None = None


@dataclass(frozen=True)
class Choice:
    """One way to run a task: the nodes, the parallelism, and the estimated time and cost."""

    instance_type: str
    gpu: str
    nodes: int
    gpus: int
    # The fewest nodes on which the model fits in memory.
    fewest_nodes: int
    memory_gib_per_gpu: float
    hours: float
    meets_deadline: bool
    parallelism: str
    purchase: str
    # The cost is None if the price is unknown.
    usd: float | None
    as_of: str | None
    # Whether the type is rarely to be had on demand.
    scarce: bool


def checkpoint_gib(task: Task) -> float:
    """Returns the most that one checkpoint takes: the weights and the optimizer's state."""
    return task.parameters * _STATE_BYTES[task.method] / _GIB


def gpu_hours(task: Task, hardware: InstanceType, *, across_nodes: bool) -> float:
    """Returns the GPU-hours that a task takes. With `across_nodes`, the network can limit the speed."""
    mfu = task.mfu or (0.4 if hardware.family.startswith("p") else 0.25)
    flops = GPUS[hardware.gpu].teraflops * 1e12 * mfu
    if across_nodes:
        # A step's bytes and its FLOP are both proportional to the parameter count, so that count cancels out.
        flops = min(flops, _TOKENS_PER_STEP * (efa_gbps(hardware) or 0) * 1e9 / 8)
    return _FLOP_PER_PARAMETER[task.method] * task.parameters * task.tokens / flops / 3600


def _bytes_per_gpu(task: Task, shards: int, tensor: int) -> float:
    width = math.cbrt(task.parameters * _WIDTH_PER_LAYER / 12)
    layers = max(width / _WIDTH_PER_LAYER, 1)
    gathered = 2 * 2 * task.parameters / layers if shards > 1 else 0
    activations = _SEQUENCE * width * (2 * layers + 34)
    return task.parameters * _STATE_BYTES[task.method] / shards + (gathered + activations) / tensor + 2 * _GIB


def _fits(task: Task, hardware: InstanceType, shards: int, tensor: int = 1) -> bool:
    return _bytes_per_gpu(task, shards, tensor) <= _USABLE * hardware.gpu_memory_mib * 1024**2


def _layout(task: Task, hardware: InstanceType, nodes: int) -> tuple[str, float]:
    """Returns the simplest parallelism that fits in memory, and the bytes that it needs on each GPU."""
    per_node, gpus = hardware.gpus, nodes * hardware.gpus
    if _fits(task, hardware, 1):
        return "one GPU" if gpus == 1 else f"DDP x {gpus}", _bytes_per_gpu(task, 1, 1)
    if _fits(task, hardware, per_node):
        name = f"FSDP {per_node} x {nodes} replicas" if nodes > 1 else f"FSDP {per_node}"
        return name, _bytes_per_gpu(task, per_node, 1)
    if _fits(task, hardware, gpus) and not (hardware.has_nvswitch and gpus > _MOST_GPUS_WITHOUT_TENSOR_PARALLELISM):
        return f"FSDP {gpus}", _bytes_per_gpu(task, gpus, 1)
    name = f"TP {per_node} x FSDP {nodes}" if nodes > 1 else f"TP {per_node}"
    return name, _bytes_per_gpu(task, gpus, per_node)


def _choice(task: Task, hardware: InstanceType) -> Choice | None:
    """Sizes a task for one instance type. Returns None if the model fits on no number of its nodes."""
    most = MAX_NODES if efa_gbps(hardware) else 1
    tensor = hardware.gpus if hardware.has_nvswitch else 1
    if not _fits(task, hardware, most * hardware.gpus, tensor):
        return None
    fewest = next(nodes for nodes in range(1, most + 1) if _fits(task, hardware, nodes * hardware.gpus, tensor))
    nodes, hours = 1, gpu_hours(task, hardware, across_nodes=False) / hardware.gpus
    if fewest > 1 or (hours > task.deadline_hours and most > 1):
        node_hours = gpu_hours(task, hardware, across_nodes=True) / hardware.gpus
        nodes = min(max(fewest, 2, math.ceil(node_hours / task.deadline_hours)), most)
        hours = node_hours / nodes
    on_demand = price("ec2", hardware.name, task.region)
    each = on_demand or price("ec2", hardware.name, task.region, "capacity_block")
    paid_hours = hours if on_demand else 24 * block_days(hours)
    parallelism, memory = _layout(task, hardware, nodes)
    return Choice(
        instance_type=hardware.name,
        gpu=hardware.gpu,
        nodes=nodes,
        gpus=nodes * hardware.gpus,
        fewest_nodes=fewest,
        memory_gib_per_gpu=round(memory / _GIB, 1),
        hours=hours,
        meets_deadline=hours <= task.deadline_hours,
        parallelism=parallelism,
        purchase="capacity-block" if each and not on_demand else "on-demand",
        usd=round(each.usd * nodes * paid_hours, 2) if each else None,
        as_of=each.as_of if each else None,
        scarce=hardware.is_scarce,
    )


def advise(task: Task) -> list[Choice]:
    """Returns the best size of each instance family in the region.

    The choices that meet the deadline come first, ordered by cost. The others follow, ordered by time.
    """

    def rank(choice: Choice) -> tuple[float, ...]:
        return (0, choice.usd or math.inf, choice.nodes) if choice.meets_deadline else (1, choice.hours)

    offered = (hardware for hardware in catalog().types.values() if task.region in hardware.zones)
    best: dict[str, Choice] = {}
    for choice in sorted(filter(None, (_choice(task, hardware) for hardware in offered)), key=rank):
        best.setdefault(choice.instance_type.partition(".")[0], choice)
    return list(best.values())
