"""Assets for Lambda and for nodes: plain copies of gpuyard's own modules, so synthesis needs no Docker."""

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
    """A new, empty folder that is deleted when the process exits."""
    folder = tempfile.mkdtemp(prefix="gpuyard-asset-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def imported_files(module: str, source_root: Path) -> list[Path]:
    """The source files of a module and of all that it imports from its own top-level package, directly or not."""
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
    """A folder with this module and all that it imports. Other changes to gpuyard leave its hash alone."""
    folder = scratch_folder()
    # Read as text, so that a checkout with Windows line endings gives the same asset.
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
