"""What a script is told, wherever it runs. Users' scripts rely on these names."""

from __future__ import annotations

from collections.abc import Mapping

# Set by torchrun or by gpuyard, so that a user's value would be ignored or break the job.
RESERVED_VARIABLES = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "MASTER_ADDR", "MASTER_PORT"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *("GPUYARD_JOB_NAME", "GPUYARD_CHECKPOINT_DIR"),
)
DATASET_PREFIX = "GPUYARD_DATASET_"

_LOG_SUFFIXES = (".log", ".txt", ".out", ".err", ".csv", ".jsonl", ".wandb")
TEMPORARY_SUFFIXES = (".tmp", ".partial", ".lock")


def dataset_variable(name: str) -> str:
    return DATASET_PREFIX + name.upper().replace("-", "_")


def checkpoints_uri(bucket: str, prefix: str, job_name: str) -> str:
    return f"s3://{bucket}/{prefix}/checkpoints/{job_name}/"


def job_variables(name: str, checkpoints: str, datasets: Mapping[str, str]) -> dict[str, str]:
    folders = {dataset_variable(dataset): folder for dataset, folder in datasets.items()}
    return {"GPUYARD_JOB_NAME": name, "GPUYARD_CHECKPOINT_DIR": checkpoints, **folders}


def is_log(file_name: str) -> bool:
    return file_name.endswith(_LOG_SUFFIXES) or "tfevents" in file_name


def is_checkpoint(file_name: str) -> bool:
    """Whether writing it is a sign that training has moved on."""
    return not is_log(file_name) and not file_name.endswith(TEMPORARY_SUFFIXES)
