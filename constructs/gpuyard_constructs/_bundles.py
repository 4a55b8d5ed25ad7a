"""Builds the code assets for Lambda and for nodes. They are copies of gpuyard's modules, so no Docker is needed."""

from __future__ import annotations

import atexit
import functools
import modulefinder
import pkgutil
import shutil
import tempfile
from pathlib import Path

import gpuyard

_SOURCE_ROOT = Path(gpuyard.__file__).parent.parent


def scratch_folder() -> Path:
    """Creates an empty folder that is deleted when the process exits."""
    folder = tempfile.mkdtemp(prefix="gpuyard-asset-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def imported_files(module: str, source_root: Path) -> list[Path]:
    """Lists the source files of a module and of its direct and indirect imports from the same top-level package."""
    package = module.partition(".")[0]
    # In an installation the source root is site-packages, where boto3 and everything else would be found too.
    other_packages = [each.name for each in pkgutil.iter_modules([str(source_root)]) if each.name != package]
    finder = modulefinder.ModuleFinder(path=[str(source_root)], excludes=other_packages)
    finder.import_hook(module)
    files = (vars(found)["__file__"] for found in finder.modules.values())
    # Python's built-in modules are found too, and have no file.
    return sorted(Path(file) for file in files if file)


@functools.cache
def bundle(module: str, *, runnable: bool = False, data: tuple[tuple[str, bytes], ...] = ()) -> str:
    """Copies a module and everything that it imports into a new folder, and returns the folder's path.

    Changes to other modules of gpuyard do not change the asset's hash. `runnable` adds a `__main__.py` that calls the
    module's `main`, and `data` adds files, each as its relative path and its content.
    """
    folder = scratch_folder()
    # The files are read as text, so that a checkout with Windows line endings gives the same asset.
    files = {
        file.relative_to(_SOURCE_ROOT).as_posix(): file.read_text(encoding="utf-8").encode()
        for file in imported_files(module, _SOURCE_ROOT)
    }
    files |= dict(data)
    if runnable:
        files["__main__.py"] = f"from {module} import main\n\nmain()\n".encode()
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return str(folder)
