"""Checks the command that follows `--`, and decides whether torchrun runs it or it runs once on each node."""

from __future__ import annotations

import ast
import os
import re
import shlex
import shutil
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path, PurePosixPath

from gpuyard.jobs.environment import Environment
from gpuyard.jobs.package import Folder
from gpuyard.jobs.references import reference_warnings, setup_warnings
from gpuyard.runtime.process_tree import SHELLS
from gpuyard.runtime.variables import PREFIX, references
from gpuyard.runtime.words import LAUNCHERS, PYTHON, script_index
from gpuyard.util.errors import InputError
from gpuyard.util.wording import nearest

_USAGE = "as in: gpuyard run CLUSTER -- train.py --epochs 3"
_SHELL_SUFFIXES = (".sh", ".bash")
_SCRIPT_SUFFIXES = (".py", *_SHELL_SUFFIXES)
# Nodes commonly have these, even if this computer does not.
_USUAL_PROGRAMS = ("python", "python3", "bash", *LAUNCHERS, "uv", "nvidia-smi")
_PYTHON_IMPORT = re.compile(rb"^\s*(import [\w.]+|from [\w.]+ import )", re.MULTILINE)
_READ_BYTES = 1024 * 1024


@dataclass(frozen=True)
class Command:
    """A checked command. Unless it runs once on each node, `words` are the arguments of `python` under torchrun."""

    words: list[str]
    once_per_node: bool = False
    warnings: list[str] = field(default_factory=list)


def read_command(command: Sequence[str], folder: Folder, environment: Environment, env: Mapping[str, str]) -> Command:
    """Checks a command against the folder and the job's variables. Raises `InputError` if it could not start."""
    if not command or not command[0]:
        raise InputError(f"Name the script or the command after `--`, or as `command` in a job file, {_USAGE}")
    if any("\0" in word for word in command):
        raise InputError("The command contains a NUL character, which no program can be given. Remove it.")
    reader = _Reader(folder, environment, has_own_path="PATH" in env)
    words, once_per_node = reader.read(command[0], list(command[1:]))
    variables = [*reference_warnings(words, env, once_per_node), *setup_warnings(environment.setup or "", env)]
    return Command(words, once_per_node, [*reader.warnings, *variables])


@dataclass
class _Reader:
    """Resolves a command's program and script against the folder, and collects warnings."""

    folder: Folder
    environment: Environment
    has_own_path: bool
    warnings: list[str] = field(default_factory=list)

    def read(self, first: str, arguments: list[str]) -> tuple[list[str], bool]:
        """Returns the words to run, and whether they run once on each node."""
        if first == "-m":
            if not arguments or not all(part.isidentifier() for part in arguments[0].split(".")):
                raise InputError("Name a module after -m, as in: gpuyard run CLUSTER -- -m package.train")
            return [first, *arguments], False
        inside = self._inside(first)
        if inside in self.folder.files:
            words, once_per_node = self._start_of(inside)
            return [*words, *arguments], once_per_node
        if first.startswith("-"):
            raise InputError(f"Expected a script, not {first}. gpuyard's own options go before `--`, {_USAGE}")
        self._refuse_shell_syntax(first)
        if first.endswith(".py"):
            if inside is None and not _has_variable(first):
                raise InputError(
                    f"{first} is outside {self.folder.path}, which is all that is uploaded. Give --dir. "
                    f"For a script that is already on the nodes, write: torchrun {first}"
                )
            return [self._script(first), *arguments], False
        if first.endswith(_SHELL_SUFFIXES) and not Path(first).is_absolute():
            return ["bash", self._script(first), *arguments], True
        if "/" in first:
            self._script(first)
        else:
            self._check_program(first)
        words = [first, *arguments]
        if (index := script_index(words)) is not None:
            words[index] = self._script(words[index])
            if PurePosixPath(first).name in SHELLS and words[index] in self.folder.files:
                self._refuse_windows_line_endings(words[index])
        return words, True

    def _inside(self, given: str) -> str | None:
        """Returns a path relative to the folder, or None if it is outside."""
        # The path is not resolved, because the script may be a symbolic link to a file outside the folder.
        root = self.folder.path
        path = Path(os.path.normpath(root / given))
        path = path if path.is_relative_to(root) else path.parent.resolve() / path.name
        return path.relative_to(root).as_posix() if path.is_relative_to(root) else None

    def _start_of(self, name: str) -> tuple[list[str], bool]:
        """Returns the words that start a file of the folder, and whether they run once on each node."""
        content, suffix = beginning_of(self.folder.path / name), PurePosixPath(name).suffix
        first_line = content.partition(b"\n")[0]
        if content.startswith(b"\x7fELF"):
            return [f"./{name}"], True
        # Python also runs compiled code and zip files, and a large file has not been read to its end.
        problem = None if b"\0" in content or len(content) == _READ_BYTES else _python_problem(content)
        imports = _PYTHON_IMPORT.search(content) is not None
        if suffix == ".py" or suffix in _SHELL_SUFFIXES:
            is_python = suffix == ".py"
        elif first_line.startswith(b"#!"):
            # A Python script may be meant to start through another program, such as `uv run`.
            is_python = b"python" in first_line or (imports and problem is None)
        else:
            is_python = imports or problem is None
        if is_python:
            if problem:
                self.warnings.append(f"{name}, {problem}. Unless the nodes' Python is newer, the job will fail")
            return [_not_an_option(name)], False
        if not first_line.startswith(b"#!") and suffix not in ("", *_SHELL_SUFFIXES):
            raise InputError(f"{name} is not a Python script. Put the program that runs it first, as in: bash {name}")
        self._refuse_windows_line_endings(name)
        return [f"./{name}"] if first_line.startswith(b"#!") else ["bash", _not_an_option(name)], True

    def _refuse_windows_line_endings(self, name: str) -> None:
        if beginning_of(self.folder.path / name).partition(b"\n")[0].endswith(b"\r"):
            raise InputError(
                f"{name} has Windows line endings, which Linux reads as part of each line. "
                f"Convert it: dos2unix {shlex.quote(name)}"
            )

    def _script(self, given: str) -> str:
        """Checks that the nodes will have a script, and returns the path by which they know it."""
        inside = self._inside(given)
        if inside in self.folder.files:
            return _not_an_option(inside) if Path(given).is_absolute() or ".." in given else given
        # An absolute path may be in the nodes' image, and Python also runs a folder.
        on_nodes = _has_variable(given) or (inside is None and Path(given).is_absolute())
        if on_nodes or (inside and PurePosixPath(inside, "__main__.py").as_posix() in self.folder.files):
            return given
        if inside is None:
            raise InputError(f"{given} is outside {self.folder.path}, which is all that is uploaded. Give --dir.")
        exists = os.path.isfile(self.folder.path / inside)  # noqa: PTH113 (pathlib raises on a name that is too long)
        guess = None if exists else self._nearest_script(inside)
        if self.environment.setup and not guess:
            self.warnings.append(f"{given} is not uploaded, so the job will fail unless --setup creates it")
            return given
        if exists:
            raise InputError(
                f"{given} would not be uploaded: git ignores it, or it is in a virtual environment. "
                f"`git check-ignore -v {shlex.quote(given)}` shows the rule."
            )
        fix = f"Did you mean {guess}?" if guess else "Run this in the script's folder, or give --dir."
        raise InputError(f"There is no script {given} in {self.folder.path}. {fix}")

    def _nearest_script(self, given: str) -> str | None:
        scripts = [name for name in self.folder.files if PurePosixPath(name).suffix in ("", *_SCRIPT_SUFFIXES)]
        elsewhere = (name for name in scripts if PurePosixPath(name).name == PurePosixPath(given).name)
        return next(elsewhere, None) or nearest(given, scripts)

    def _refuse_shell_syntax(self, first: str) -> None:
        if re.match(r"[A-Za-z_]\w*=", first):
            raise InputError(f"Give the variable {first.partition('=')[0]} before `--`, as --env NAME=VALUE.")
        if re.search(r"\s", first) and not os.path.lexists(self.folder.path / first):
            raise InputError(
                f"There is no script or program {first[:100]!r}. Give a command's words without quotes around them "
                "all, or have a shell read them: bash -c 'COMMAND'"
            )
        if first in ("cd", "source", "export", "."):
            raise InputError(f"`{first}` works only inside a shell. Write the command as: bash -c 'COMMAND'")

    def _check_program(self, name: str) -> None:
        """Refuses a name that looks like a slip, unless the job installs something, which could be that program."""
        if name in _USUAL_PROGRAMS or PYTHON.fullmatch(name) or _has_variable(name) or shutil.which(name):
            return
        if os.path.isfile(self.folder.path / name):  # noqa: PTH113 (pathlib raises on a name that is too long)
            self._script(name)
            return
        guess = self._nearest_script(name) or nearest(name, _USUAL_PROGRAMS)
        may_be_installed = self.environment.installs or self.has_own_path
        problem = f"{name} is neither a script in {self.folder.path} nor a program that this computer has"
        if guess and not may_be_installed:
            raise InputError(f"{problem}. Did you mean {guess}? If the nodes do have it, write: env {name}")
        if guess or not may_be_installed:
            hint = f". Did you mean {guess}? It" if guess else ", so the job"
            self.warnings.append(f"{problem}{hint} will fail unless the nodes have {name}")


def beginning_of(file: Path) -> bytes:
    """Returns as much of a script or a program as the checks look at."""
    try:
        with file.open("rb") as reader:
            return reader.read(_READ_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _has_variable(word: str) -> bool:
    return any(name.startswith(PREFIX) for name in references([word]))


def _not_an_option(name: str) -> str:
    return f"./{name}" if name.startswith("-") else name


def _python_problem(source: bytes) -> str | None:
    """Says why this computer's Python cannot parse a script, or returns None if it can."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(source)
    except SyntaxError as error:
        return f"line {error.lineno}, is not valid in Python {sys.version_info[0]}.{sys.version_info[1]}: {error.msg}"
    except (MemoryError, RecursionError):
        # The parser gives up on very deep nesting, which says nothing about the language.
        return None
    return None


def generate_name(command: Sequence[str], now: float) -> str:
    """Returns a timestamped job name, so that a new job never silently resumes from an earlier job's checkpoints."""
    if "-m" in command[:2] and command[-1] != "-m" and (command[0] == "-m" or PYTHON.fullmatch(command[0])):
        stem = command[command.index("-m") + 1].rpartition(".")[2]
    else:
        stem = PurePosixPath(command[script_index(command) or 0]).stem
    plain = re.sub(r"[^A-Za-z0-9]+", "-", stem).strip("-")[:30] or "job"
    return f"{plain}-{datetime.fromtimestamp(now, timezone.utc):%Y%m%d-%H%M%S}"
