"""A job's virtual environment, which lies on top of the image's Python, and the commands that fill it."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import site
import sys
import sysconfig
import venv
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuyard.runtime.build_record import SHARED, normal_name
from gpuyard.runtime.output import OWN_LABEL, Output, follow, start
from gpuyard.runtime.plan import Plan

# These folders of an environment follow its `bin` on PATH.
IMAGE_PROGRAMS, UV_FOLDER = "image-bin", "uv"
IMAGE_PTH = "image.pth"

_KEPT_OUTPUT_BYTES = 200_000
_IMPORT_ERRORS = re.compile(r"\b(ModuleNotFoundError|ImportError|PackageNotFoundError)\b")
# A build's Python runs this when it starts. It appends the folders only once an import has failed, because an isolated
# build arranges its path after that start, and its own tools must come first.
_LAST_RESORT = """\
import sys
from importlib.machinery import PathFinder
class JobPackages:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if path is None:
            sys.path += [folder for folder in {folders!r} if folder not in sys.path]
            return PathFinder.find_spec(name)
sys.meta_path.append(JobPackages)
"""


class InstallError(Exception):
    """The environment cannot be built. The message follows the installer's output, and says what to do."""


@dataclass(frozen=True)
class Outcome:
    """How a command ended, and the end of its output."""

    status: int
    text: str

    @property
    def lacked_a_module(self) -> bool:
        return self.status != 0 and _IMPORT_ERRORS.search(self.text) is not None


@dataclass(frozen=True)
class Package:
    """An installed package. `origin` is its direct_url.json, which a package from an index does not have."""

    version: str
    origin: dict[str, Any]
    distribution: importlib.metadata.Distribution

    @property
    def is_editable(self) -> bool:
        return bool(self.origin.get("dir_info", {}).get("editable"))


def image_package_folders() -> list[str]:
    """Returns this Python's site-packages, and the folders that their .pth files add."""
    site_packages = site.getsitepackages()
    return list(itertools.dropwhile(lambda folder: folder not in site_packages, sys.path))


def packages_in(folders: Iterable[str | Path]) -> dict[str, Package]:
    """Returns the packages in the folders by name. An earlier folder hides a later one, as it does for an import."""
    found: dict[str, Package] = {}
    for each in importlib.metadata.distributions(path=[str(folder) for folder in folders]):
        metadata = each.metadata
        if metadata and "Name" in metadata:
            origin = json.loads(each.read_text("direct_url.json") or "{}")
            found.setdefault(normal_name(metadata["Name"]), Package(metadata["Version"], origin, each))
    return found


def image_digest(image: Mapping[str, Package]) -> str:
    versions = sorted((name, package.version) for name, package in image.items())
    return hashlib.sha256(json.dumps([sys.version_info[:2], versions]).encode()).hexdigest()[:16]


class _KeptOutput(Output):
    """Also keeps the end of what a command has written."""

    kept = b""

    def feed(self, data: bytes) -> None:
        self.kept = (self.kept + data)[-_KEPT_OUTPUT_BYTES:]
        super().feed(data)


class VirtualEnvironment:
    """The environment of `plan`, while it is being built. `scratch` is an empty folder that is deleted afterwards."""

    def __init__(self, folder: Path, plan: Plan, scratch: Path) -> None:
        assert plan.environment is not None
        self._launcher_folder, self.plan, self.scratch = folder, plan, scratch
        self.folder, self.code = Path(plan.environment), Path(plan.code)
        self.shared = self.folder / SHARED
        self.image = packages_in(image_package_folders())
        self._build_variables: dict[str, str] = {}

    @property
    def site_packages(self) -> Path:
        (folder,) = self.folder.glob("lib/python*/site-packages")
        return folder

    @property
    def sees_image(self) -> bool:
        return (self.site_packages / IMAGE_PTH).exists()

    def packages(self) -> dict[str, Package]:
        """Returns the packages that are installed in the environment itself."""
        return packages_in([self.site_packages])

    def versions(self) -> dict[str, str]:
        """Returns the versions of the environment's own packages, except the editable ones."""
        return {name: each.version for name, each in self.packages().items() if not each.is_editable}

    def run(self, label: str, *command: str | Path, variables: Mapping[str, str] | None = None) -> Outcome:
        """Runs a command in the code folder, and copies its output to the job's. If it fails, its children end too."""
        output, before = _KeptOutput(self._launcher_folder, self.plan, f"[{label}]"), dict(os.environ)
        # The variables may hold credentials, so they are not passed as arguments of `env`.
        os.environ.update({**self._build_variables, **(variables or {})})
        try:
            process = start([str(word) for word in command], self.plan.code, own_group=True)
        finally:
            os.environ.clear()
            os.environ.update(before)
        follow(process, output)
        if process.returncode:
            # When one build fails, uv leaves the others running, and the next try would compile in the same folders.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        return Outcome(process.returncode, output.kept.decode(errors="replace"))

    def say(self, line: str) -> None:
        """Writes a line of gpuyard's own to the job's output."""
        Output(self._launcher_folder, self.plan, OWN_LABEL).write(line)

    def write_lines(self, name: str, lines: Iterable[str]) -> Path:
        """Writes a scratch file for an installer to read, and returns its path."""
        (self.scratch / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return self.scratch / name

    def clear(self, *, keep: Iterable[str] = ()) -> None:
        """Empties the folder, except for the job's record. The folder itself may be a container's volume."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for each in self.folder.iterdir():
            if each.name in (SHARED, *keep):
                continue
            if each.is_dir() and not each.is_symlink():
                shutil.rmtree(each)
            else:
                each.unlink()

    def create(self) -> None:
        """Creates an empty environment that can import the image's packages, including PyTorch and pip."""
        self.clear()
        # It gets its own pip only if the image has none, because Ubuntu's Python cannot install one.
        with_pip = not importlib.util.find_spec("pip") and importlib.util.find_spec("ensurepip") is not None
        venv.create(self.folder, symlinks=True, with_pip=with_pip)
        # pip hides from an isolated build the folders that are listed as bare paths. It would miss one that only a line
        # of code adds, and build with the image's setuptools.
        lines = image_package_folders()
        # These add no further folder. They run the import hooks of the image's .pth files, as editable installs need.
        lines += [f"import site; site.addsitedir({folder!r})" for folder in site.getsitepackages()]
        (self.site_packages / IMAGE_PTH).write_text("".join(f"{line}\n" for line in lines))
        self._adopt_image_programs()

    def add_program(self, name: str, *command: str | Path) -> None:
        """Puts a program on the job's PATH that runs a command with the program's arguments."""
        file = self.folder / IMAGE_PROGRAMS / name
        file.parent.mkdir(exist_ok=True)
        file.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        file.chmod(0o755)

    def _adopt_image_programs(self) -> None:
        """Has the image's Python programs, such as torchrun, run in the environment, where they see its packages."""
        for program in Path(sysconfig.get_path("scripts")).glob("*"):
            with contextlib.suppress(OSError), program.open("rb") as file:
                first = re.fullmatch(rb"#!(\S+/python[\d.]*)\s*", file.readline(500))
                if first and Path(os.fsdecode(first[1])).samefile(sys.executable):
                    self.add_program(program.name, self.plan.python, program)
        for name in ("pip", "pip3"):
            self.add_program(name, self.plan.python, "-m", "pip")

    @contextlib.contextmanager
    def visible_to_builds(self) -> Iterator[None]:
        """Lets an isolated build import the job's packages and the image's, after the tools that it has asked for.

        Switching isolation off would do the first, but the build would then not get its tools.
        """
        folders = [str(self.site_packages), *(image_package_folders() if self.sees_image else ())]
        code = _LAST_RESORT.format(folders=folders)
        # pip builds with the environment's Python and replaces PYTHONPATH. uv builds with another, and keeps it.
        hook, custom = self.site_packages / "visible-to-builds.pth", self.scratch / "visible-to-builds"
        hook.write_text(f"import sys; exec({code!r}, {{}})\n")
        custom.mkdir(exist_ok=True)
        (custom / "sitecustomize.py").write_text(code)
        self._build_variables = {"PYTHONPATH": ":".join(filter(None, [str(custom), os.environ.get("PYTHONPATH")]))}
        try:
            yield
        finally:
            self._build_variables = {}
            hook.unlink()
