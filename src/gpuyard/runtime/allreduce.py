"""The script of `gpuyard check`: `allreduce.py BYTES NODES` times an all-reduce in each group of NODES nodes.

Each rank first tries a convolution, which on a GPU is the first use of cuDNN.
"""

from __future__ import annotations

import json
import os
import sys
import time

import torch
import torch.distributed as dist

_WARM_UPS, _ROUNDS = 5, 20
_CPU_BYTES = 4 * 1024 * 1024


def _convolution_problem(device: torch.device) -> str | None:
    """Runs one convolution forwards and backwards. Returns what went wrong, or None if the result is right."""
    try:
        images = torch.ones(2, 8, 10, 10, device=device)
        weights = torch.ones(8, 8, 3, 3, device=device, requires_grad=True)
        result = torch.nn.functional.conv2d(images, weights)
        (gradient,) = torch.autograd.grad(result.sum(), weights)
        # An output sums 8 channels of 3 by 3, and a weight is used for 2 outputs of 8 by 8.
        largest_error = max(float((result.detach() - 72).abs().max()), float((gradient - 128).abs().max()))
    except RuntimeError as error:
        return " ".join(str(error).split())[:300]
    return None if largest_error < 1 else "it gave a wrong result"


def _bus_gb_per_second(size: int, device: torch.device, group: dist.ProcessGroup, ranks: int) -> float:
    """Times an all-reduce of `size` bytes in the group, and returns its bus bandwidth."""
    data = torch.ones(size // 4, device=device)
    dist.all_reduce(data, group=group)
    if not bool((data == ranks).all()):
        raise SystemExit("the all-reduce gave a wrong sum")
    data.zero_()

    def seconds_for(rounds: int) -> float:
        began = time.perf_counter()
        for _ in range(rounds):
            dist.all_reduce(data, group=group)
        # Reading a value waits for the GPU.
        data[0].item()
        return time.perf_counter() - began

    seconds_for(_WARM_UPS)
    # This is the formula of nccl-tests, so that the result can be compared with the published figures.
    return size * _ROUNDS / seconds_for(_ROUNDS) * 2 * (ranks - 1) / ranks / 1e9


def main() -> None:
    """Prints each result as a label and JSON. `gpuyard check` parses these lines, so the labels are a format."""
    on_gpu, per_node = torch.cuda.is_available(), int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    if problem := _convolution_problem(device):
        print("convolution:", json.dumps({"node": int(os.environ["RANK"]) // per_node, "problem": problem}))
    backend, size = ("nccl", int(sys.argv[1])) if on_gpu else ("gloo", _CPU_BYTES)
    dist.init_process_group(backend)
    nodes = dist.get_world_size() // per_node
    group_nodes = min(int(sys.argv[2]), nodes)
    # The last group overlaps the one before it, if that is what it takes to test every node.
    for first in sorted({min(start, nodes - group_nodes) for start in range(0, nodes, group_nodes)}):
        ranks = list(range(first * per_node, (first + group_nodes) * per_node))
        if first % group_nodes:
            dist.barrier()
        group = dist.new_group(ranks)
        if dist.get_rank() in ranks:
            speed = _bus_gb_per_second(size, device, group, len(ranks))
            if dist.get_rank() == ranks[0]:
                result = {"first": first, "nodes": group_nodes, "backend": backend, "gb_per_second": speed}
                print("all-reduce:", json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
