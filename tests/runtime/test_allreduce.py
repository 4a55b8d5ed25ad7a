"""The script of `gpuyard check`, with real PyTorch on the CPU."""

import importlib.util
import os
import sys

import pytest

from gpuyard.jobs.network_check import judge
from gpuyard.sandbox.machine import SHARED_COMPUTER
from tests.support.commands import run

ON_THE_CPU = "PyTorch found no GPU, so this timed the CPUs over TCP"
MISMATCH = "cuDNN error: CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH"


@pytest.mark.parametrize(
    ("damage", "problems"),
    [
        # tests/scenarios/test_jobs.py runs the undamaged script on a pool.
        pytest.param("", [], marks=pytest.mark.full, id="healthy"),
        pytest.param(f"raise RuntimeError({MISMATCH!r})", [f"a convolution failed on i-1: {MISMATCH}"], id="cudnn"),
        pytest.param(
            "result = result * float('nan')",
            ["a convolution failed on i-1: it gave a wrong result"],
            marks=pytest.mark.full,
            id="wrong",
        ),
    ],
)
def test_a_convolution_that_fails_is_named_and_the_network_is_still_timed(damage, problems):
    code = f"""
import runpy, torch
def conv2d(*arguments):
    result = torch.conv2d(*arguments)
    {damage}
    return result
torch.nn.functional.conv2d = conv2d
runpy.run_path({importlib.util.find_spec("gpuyard.runtime.allreduce").origin!r}, run_name="__main__")
"""
    place = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    printed = run(sys.executable, "-c", code, 1024, 2, env=os.environ | SHARED_COMPUTER | place).stdout
    check = judge("g6e.8xlarge", (f"[rank 0] {line}" for line in printed.splitlines()), ["i-1"], [])
    assert (check.problems, len(check.groups)) == ([ON_THE_CPU, *problems], 1)
