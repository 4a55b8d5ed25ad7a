"""Parses the arguments of `gpuyard run`, and validates all that can be validated without an AWS account."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from gpuyard.jobs.package import Folder, read_folder
from gpuyard.profile.findings import shown
from gpuyard.runtime.container import SECRET_PREFIX
from gpuyard.runtime.contract import DATASET_PREFIX, RESERVED_VARIABLES
from gpuyard.util.durations import MINUTE, TEN_YEARS, parse_duration
from gpuyard.util.errors import InputError
from gpuyard.util.names import IMAGE_PATTERN
from gpuyard.util.wording import nearest

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"
_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
_SECRET_ARN = r"arn:aws[a-z-]*:secretsmanager:[a-z0-9-]+:\d{12}:secret:[A-Za-z0-9/_+=.@-]+"
_LOOKS_SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)$")
_LAUNCHERS = re.compile(r"python[0-9.]*|torchrun|accelerate|deepspeed|bash|sh")
# The request is kept small, because every node reads the job's record every few seconds.
_MAX_REQUEST_BYTES = 32 * 1024
_MIN_STALL_TIMEOUT = MINUTE
_USAGE = "as in: gpuyard run CLUSTER -- train.py --epochs 3"


@dataclass(frozen=True)
class Request:
    """A validated job, independent of the backend that will run it."""

    name: str
    command: list[str]
    folder: Folder
    env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    image: str | None = None
    park: bool = False
    stall_timeout: float | None = None

    @property
    def requirements(self) -> str | None:
        return None if self.image else self.folder.requirements

    @property
    def warnings(self) -> list[str]:
        found = list(self.folder.warnings)
        if self.image and self.folder.requirements is not None:
            found.append("with --image, requirements.txt is not installed")
        for name in filter(_LOOKS_SECRET.search, self.env):
            found.append(f"--env {name} is stored with the job. For a token, use --secret {name}=ARN")
        return found


def read_request(
    command: Sequence[str],
    folder: Path,
    now: float,
    *,
    name: str | None = None,
    env: Sequence[str] = (),
    secrets: Sequence[str] = (),
    image: str | None = None,
    park: bool = False,
    stall_timeout: str | None = None,
) -> Request:
    """Validates the arguments of `gpuyard run`, and lists the files to upload. Raises `InputError` for bad input."""
    if not command:
        raise InputError(f"Name the script after `--`, {_USAGE}")
    if name is not None and not re.fullmatch(NAME_PATTERN, name):
        raise InputError(f"--name: {name!r} is not up to 64 letters, digits, hyphens and underscores, like llama-7b.")
    if image is not None and not re.fullmatch(IMAGE_PATTERN, image):
        raise InputError(f"--image: {image!r} is not an image's name. Write it like nvcr.io/nvidia/pytorch:25.06-py3.")
    variables, arns = _parse_variables("--env", env), _parse_variables("--secret", secrets)
    for variable, arn in arns.items():
        if variable in variables:
            raise InputError(f"{variable} is given with both --env and --secret. Remove one.")
        # The error does not repeat the value, because it may be the token itself.
        if not re.fullmatch(_SECRET_ARN, arn):
            raise InputError(
                f"--secret {variable}: give the ARN of a secret in Secrets Manager, not its value. "
                "`aws secretsmanager create-secret` prints one."
            )
    if len(json.dumps([list(command), variables, arns])) > _MAX_REQUEST_BYTES:
        raise InputError(f"The arguments and variables are over {_MAX_REQUEST_BYTES // 1024} KiB. Put them in a file.")
    timeout, files = _parse_stall_timeout(stall_timeout), read_folder(folder)
    words = _resolve_command(command, files)
    return Request(
        name=name or _generate_name(words, now),
        command=words,
        folder=files,
        env=variables,
        secrets=arns,
        image=image,
        park=park,
        stall_timeout=timeout,
    )


def _parse_stall_timeout(text: str | None) -> float | None:
    if text is None:
        return None
    if (seconds := parse_duration(text)) is None or not _MIN_STALL_TIMEOUT <= seconds <= TEN_YEARS:
        raise InputError(
            f"--stall-timeout: {shown(text)} is not a length of time from a minute to ten years. Write it like 30m."
        )
    return seconds


def _parse_variables(option: str, given: Sequence[str]) -> dict[str, str]:
    variables: dict[str, str] = {}
    for each in given:
        name, has_value, value = each.partition("=")
        if not re.fullmatch(_VARIABLE, name) or not has_value:
            what = f"{each!r} is not NAME=VALUE" if option == "--env" else "that is not NAME=ARN"
            raise InputError(f"{option}: {what}, where NAME has letters, digits and underscores.")
        if name in RESERVED_VARIABLES or name.startswith((DATASET_PREFIX, SECRET_PREFIX)):
            raise InputError(f"{option}: {name} is set by gpuyard or torchrun. Remove it.")
        if variables.setdefault(name, value) != value:
            raise InputError(f"{option}: {name} is given twice. Remove one.")
    return variables


def _resolve_command(command: Sequence[str], folder: Folder) -> list[str]:
    script, *arguments = command
    if script == "-m":
        if not arguments or not all(part.isidentifier() for part in arguments[0].split(".")):
            raise InputError("Name a module after -m, as in: gpuyard run CLUSTER -- -m package.train")
        return list(command)
    # The path is not resolved, because the script may be a symbolic link to a file outside the folder.
    path = Path(os.path.normpath(folder.path / script))
    path = path if path.is_relative_to(folder.path) else path.parent.resolve() / path.name
    inside = path.relative_to(folder.path).as_posix() if path.is_relative_to(folder.path) else None
    if inside in folder.files and not script.endswith(".sh"):
        return [f"./{inside}" if inside.startswith("-") else inside, *arguments]
    if _LAUNCHERS.fullmatch(script) or script.endswith(".sh"):
        raise InputError(f"gpuyard starts torchrun itself, so give a Python script in place of {script}, {_USAGE}")
    if script.startswith("-"):
        raise InputError(f"Expected a script, not {script}. gpuyard's own options go before `--`, {_USAGE}")
    if inside is None:
        raise InputError(f"{script} is outside {folder.path}, which is all that is uploaded. Give --dir.")
    if os.path.isfile(path):  # noqa: PTH113 (pathlib raises on a name that is too long)
        raise InputError(f"{script} would not be uploaded: .gitignore leaves it out, or it is in a virtualenv.")
    guess = nearest(inside, (name for name in folder.files if name.endswith(".py")))
    fix = f"Did you mean {guess}?" if guess else "Run this in the script's folder, or give --dir."
    raise InputError(f"There is no script {script} in {folder.path}. {fix}")


def _generate_name(command: Sequence[str], now: float) -> str:
    """Returns a timestamped job name, so that a new job never silently resumes from an earlier job's checkpoints."""
    stem = command[1].rpartition(".")[2] if command[0] == "-m" else Path(command[0]).stem
    plain = re.sub(r"[^A-Za-z0-9]+", "-", stem).strip("-")[:30] or "job"
    return f"{plain}-{datetime.fromtimestamp(now, timezone.utc):%Y%m%d-%H%M%S}"
