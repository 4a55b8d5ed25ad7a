"""Builds the code assets for Lambda and for nodes. They are copies of gpuyard's modules, so no Docker is needed."""

from __future__ import annotations

import atexit
import dis
import functools
import importlib.util
import modulefinder
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

import gpuyard

_SOURCE_ROOT = Path(gpuyard.__file__).parent.parent
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


def scratch_folder() -> Path:
    """Creates an empty folder that is deleted when the process exits."""
    folder = tempfile.mkdtemp(prefix="gpuyard-asset-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _import_statements(code: CodeType) -> Iterator[tuple[int, str, Sequence[str]]]:
    """Yields each import in compiled code and in its functions: the leading dots, the module, and the names from it."""
    # Most functions import nothing, and reading all their instructions would take a tenth of a quick synthesis.
    if _IMPORT_NAME in code.co_code[::2]:
        instructions: Iterator[Any] = modulefinder.ModuleFinder().scan_opcodes(code)
        for kind, parts in instructions:
            if kind != "store":
                *_, names, module = parts
                yield parts[0] if kind == "relative_import" else 0, module, names or ()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _import_statements(constant)


@functools.cache
def _direct_imports(module: str, file: Path) -> frozenset[str]:
    """Returns the names that may be modules which this one imports. The bundles share most of their modules."""
    code = SourceFileLoader(module, str(file)).get_code(module)
    assert code is not None
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    found = set()
    for level, name, attributes in _import_statements(code):
        imported = importlib.util.resolve_name("." * level + name, package)
        found |= {imported, *(f"{imported}.{attribute}" for attribute in attributes)}
    return frozenset(found)


def imported_files(module: str, source_root: Path) -> list[Path]:
    """Lists the source files of a module and of its direct and indirect imports from the same top-level package."""
    files, seen, unread = [], set(), [module]
    while unread:
        name = unread.pop()
        # In an installation the source root is site-packages, where boto3 and everything else would be found too.
        if name in seen or name.partition(".")[0] != module.partition(".")[0]:
            continue
        seen.add(name)
        path = source_root.joinpath(*name.split("."))
        for file in filter(_is_module_file, (path / "__init__.py", path.with_suffix(".py"))):
            files.append(file)
            unread += [name.rpartition(".")[0], *_direct_imports(name, file)]
    if not files:
        raise ImportError(f"There is no module {module} in {source_root}")
    return sorted(files)


def _is_module_file(file: Path) -> bool:
    """On a disk that ignores case, the class `Clock` of a package would otherwise be taken for its module `clock`."""
    return file.is_file() and file.name in os.listdir(file.parent)  # noqa: PTH208 (pathlib compares without case)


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
