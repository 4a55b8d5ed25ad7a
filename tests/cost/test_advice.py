import json

import pytest

from gpuyard.cost.advice import Task, advise, gpu_hours
from gpuyard.hardware.catalog import catalog
from gpuyard.hardware.performance import GPUS, efa_gbps
from gpuyard.hardware.prices import price
from gpuyard.profile import load_profile
from gpuyard.util.quantities import parse_quantity
from tests.support.commands import run
from tests.support.profiles import ROOT


@pytest.mark.parametrize(
    ("name", "parameters", "tokens", "instance_type", "published"),
    [
        ("Llama 2 7B", 7e9, 2e12, "p4de.24xlarge", 184_320),
        ("Llama 2 70B", 70e9, 2e12, "p4de.24xlarge", 1_720_320),
        ("Llama 3.1 405B", 405e9, 15.6e12, "p5.48xlarge", 30_840_000),
        ("BLOOM 176B", 176e9, 366e9, "p4de.24xlarge", 1_082_990),
        ("Llama 3 8B", 8e9, 15e12, "p5.48xlarge", 1_300_000),
    ],
)
def test_the_manual_has_the_errors_against_published_runs(name, parameters, tokens, instance_type, published):
    hours = gpu_hours(Task(parameters, tokens, "full", 1, ""), catalog().types[instance_type], across_nodes=True)
    (row,) = (line for line in (ROOT / "docs/cost.md").read_text().splitlines() if line.startswith(f"| {name} |"))
    assert row.endswith(f"| {published:,} | {round(hours, -3):,.0f} | {hours / published - 1:+.0%} |")


def test_70b_on_a_trillion_tokens_worked_out():
    choices = advise(Task(70e9, 1e12, "full", 720, "us-east-1"))
    p5 = next(each for each in choices if each.instance_type == "p5.48xlarge")
    node_hours = 6 * 70e9 * 1e12 / (8 * 989e12 * 0.4) / 3600
    # 1,120 GB of state is more than one node's 640, and 36,864 node-hours in 720 take 52 nodes.
    assert (p5.fewest_nodes, p5.nodes, p5.usd, p5.parallelism) == (2, 52, round(node_hours * 55.04, 2), "FSDP 416")
    in_time = [each.usd for each in choices if each.meets_deadline]
    assert (in_time, choices[-1].meets_deadline) == (sorted(in_time), False)


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("parameters", [1e8, 7e9, 70e9, 405e9, 2e12])
def test_every_choice_fits_and_has_efa_if_it_needs_it(parameters, method):
    for choice in advise(Task(parameters, 1e10, method, 720, "us-east-2")):
        hardware = catalog().types[choice.instance_type]
        assert (
            parameters * (16 if method == "full" else 2) / choice.gpus / 2**30
            < choice.memory_gib_per_gpu
            <= hardware.gpu_memory_mib / 1024
        )
        assert choice.nodes == 1 or hardware.efa_cards


def test_a_short_run_on_a_capacity_block_costs_the_whole_day():
    (choice, *_) = (
        each for each in advise(Task(1e9, 1e9, "lora", 720, "us-east-2")) if each.usd and each.purchase != "on-demand"
    )
    assert choice.hours < 24
    assert choice.usd == round(24 * price("ec2", choice.instance_type, "us-east-2", "capacity_block").usd, 2)


def test_every_type_has_its_figures():
    assert all(each.gpu in GPUS and bool(efa_gbps(each)) == bool(each.efa_cards) for each in catalog().types.values())


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("70B", 7e10),
        ("7e9", 7e9),
        ("1.5T", 1.5e12),
        ("350m", 3.5e8),
        (" 7 billion", 7e9),
        ("7,000,000", 7e6),
        (".5b", 5e8),
    ]
    + [(text, None) for text in ("1,5B", "0,500B", "-7B", "", "B", "7BB", "nan", "inf", "1e999", "8x7B", "\u0667")],
)
def test_sizes_are_read_as_people_write_them(text, number):
    assert parse_quantity(text) == number


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--params", "0"], 2, "like 70B"),
        (["--params", "70"], 2, "from 1M"),
        (["--params", "7B", "--tokens", "-1T"], 2, "--tokens"),
        (["--params", "7B", "--deadline", "30"], 2, "like 36h"),
        (["--params", "500T"], 1, "fit on no 1,000 nodes"),
        (["--params", "405B", "--tokens", "15T", "--deadline", "36h"], 1, "later --deadline"),
    ],
)
def test_absurd_input_gets_a_clear_answer(arguments, status, words):
    assert words in run("gpuyard", "advise", *arguments, expect=status).stderr


def test_it_writes_a_valid_profile_for_its_first_choice(tmp_path):
    done = run(
        "gpuyard",
        "advise",
        "--params",
        "13B",
        "--tokens",
        "50B",
        "--deadline",
        "2d",
        "--write",
        tmp_path / "a.yaml",
        "--json",
    )
    first, (pool,) = json.loads(done.stdout)["choices"][0], load_profile(tmp_path / "a.yaml").compute
    assert (pool.instance_type, pool.nodes) == (first["instance_type"], first["nodes"])
