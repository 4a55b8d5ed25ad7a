"""Starts a job's processes on one node: `python launcher.py MODE FOLDER`, where FOLDER holds plan.json.

This file is copied out to run under the job's own Python, which may be a container's. So it stands alone, and uses only
the standard library of Python 3.8. The modes `prepare` and `node` read the secrets from standard input, as JSON.

    prepare   builds the job's Python environment
    node      replaces itself with torchrun, which starts one `worker` for each rank
    worker    runs the script, labels its output, and records how it ended
"""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import json
import os
import re
import resource
import select
import shutil
import signal
import site
import subprocess
import sys
import time
import venv
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

PLAN, OUTPUT, TORCHRUN_OUTPUT = "plan.json", "output", "torchrun-output"
# Whoever starts the launcher creates the file STOP to have the ranks signalled. The workers create the other files.
STOP, ACTIVITY, OVER_TCP, EXIT_PREFIX = "stop", "activity", "over-tcp", "exit-"
ENVIRONMENT_DONE = "done"

LAST_LINES = 25
_LONGEST_LINE = 8000
_PROGRESS_BAR_SECONDS = 10
_SHORTEST_SECRET = 4
_SHUTDOWN_SECONDS = 15
# This is the limit that gpuyard-node.service gives a job that runs without a container.
_OPEN_FILES = 1048576
# The signals that torchrun passes on to each worker's process group.
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_FALLBACK = re.compile(r"NCCL INFO.*(using network socket|selected provider is (?!efa))", re.IGNORECASE)
_JSON_VALUE = re.compile(r':\s*"((?:[^"\\]|\\.)*)"')
# This repeats contract.GPUYARD_LINE_PREFIX, without its space, because this file cannot import it.
_OWN_LABEL = "gpuyard:"
_TCP_WARNING = "WARNING: NCCL runs over TCP, not EFA, and is many times slower"


@dataclass(frozen=True)
class Plan:
    """What to run on this node and how to reach the others. It is stored in plan.json."""

    command: list[str]
    code: str
    variables: dict[str, str]
    secrets: list[str] = field(default_factory=list)
    # The folder of the virtual environment, if there are requirements.
    environment: str | None = None
    nodes: int = 1
    node_rank: int = 0
    processes: int = 1
    address: str = "127.0.0.1"
    port: int = 0
    efa: bool = False

    @property
    def python(self) -> str:
        return f"{self.environment}/bin/python" if self.environment else sys.executable


class Output:
    """Appends labelled lines to the node's output file, and masks the secrets in them."""

    def __init__(self, folder: Path, plan: Plan, label: str) -> None:
        self._folder, self._label = folder, label
        self._file = (folder / OUTPUT).open("ab", buffering=0)
        values = [os.environ.get(name, "") for name in plan.secrets]
        # The Secrets Manager console stores a secret as JSON, and a script is likely to print just one of its values.
        values += [text for value in values if value.lstrip()[:1] == "{" for text in _JSON_VALUE.findall(value)]
        parts = {part.strip() for value in values for part in value.splitlines()}
        self._secrets = sorted((part.encode() for part in parts if len(part) >= _SHORTEST_SECRET), key=len)[::-1]
        # Unless the user set NCCL_DEBUG, NCCL's report is enabled only to see which network it uses, and is hidden.
        self._hides_nccl = "NCCL_DEBUG" not in plan.variables
        self._expects_efa = plan.efa and plan.nodes > 1
        self._pending = b""
        self._bar_at = self._touched_at = 0.0
        self.last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self.last_at = 0.0

    def feed(self, data: bytes) -> None:
        """Takes the next bytes of a process's output, and writes the lines that they complete."""
        self.last_at = time.time()
        if self.last_at - self._touched_at > 1:
            self._touched_at = self.last_at
            (self._folder / ACTIVITY).touch()
        data = self._pending + data
        for secret in self._secrets:
            data = data.replace(secret, b"***")
        *lines, rest = data.split(b"\n")
        for line in lines:
            self.write(line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"))
        # A progress bar redraws its line, and would fill the log. The last byte may be half of a "\r\n".
        drawn, found, tail = rest[:-1].rpartition(b"\r")
        if found:
            rest = tail + rest[-1:]
            if drawn.strip() and self.last_at - self._bar_at > _PROGRESS_BAR_SECONDS:
                self._bar_at = self.last_at
                self.write(drawn.rpartition(b"\r")[2].decode(errors="replace"))
        # The end of a long line is held back, because it could be the start of a secret.
        held = len(self._secrets[0]) if self._secrets else 0
        while len(rest) > _LONGEST_LINE + held:
            self.write(rest[:_LONGEST_LINE].decode(errors="replace"))
            rest = rest[_LONGEST_LINE:]
        self._pending = rest

    def finish(self) -> None:
        """Writes the last line, if it had no newline."""
        if self._pending:
            self.feed(b"\n")

    def write(self, line: str) -> None:
        if self._expects_efa and _FALLBACK.search(line):
            self.warn_of_tcp(line.partition("NCCL INFO")[2].strip())
        if self._hides_nccl and " NCCL INFO " in line:
            return
        if line.strip():
            self.last_lines.append(line[:300])
        for start in range(0, len(line) or 1, _LONGEST_LINE):
            self._file.write(f"{self._label} {line[start : start + _LONGEST_LINE]}\n".encode(errors="replace"))

    def warn_of_tcp(self, evidence: str) -> None:
        """Warns that NCCL does not use EFA, once for each node, and leaves the file OVER_TCP for the agent."""
        if not (self._folder / OVER_TCP).exists():
            (self._folder / OVER_TCP).touch()
            self._file.write(f"{_OWN_LABEL} {_TCP_WARNING} ({evidence})\n".encode())


class _Stopper:
    """Sends SIGTERM once the file `stop` exists, but lets a script that is already shutting down end by itself.

    Such a script has learned of the stop from another rank, and has saved. Python removes its signal handlers as it
    shuts down, so the signal would kill it, and its last checkpoint would be set aside as possibly incomplete.
    """

    def __init__(self, process: subprocess.Popen[bytes], stop: Path) -> None:
        self._process, self._stop = process, stop
        self._had_handler = self._sent = False
        self.asked_at: float | None = None

    def _has_handler(self) -> bool:
        try:
            caught = re.search(rb"SigCgt:\s*(\w+)", Path(f"/proc/{self._process.pid}/status").read_bytes())
        except OSError:
            return False
        return bool(caught and int(caught[1], 16) >> (signal.SIGTERM - 1) & 1)

    def poll(self) -> None:
        self._had_handler = self._had_handler or self._has_handler()
        if self._sent or not self._stop.exists():
            return
        self.asked_at = self.asked_at or time.monotonic()
        if not self._had_handler or self._has_handler() or time.monotonic() - self.asked_at > _SHUTDOWN_SECONDS:
            self._sent = True
            self._process.send_signal(signal.SIGTERM)


def _follow(process: subprocess.Popen[bytes], output: Output, stopper: _Stopper | None = None) -> None:
    """Copies a process's output until the process ends. The pipe may stay open longer, if a child has inherited it."""
    assert process.stdout is not None
    pipe, ended_at = process.stdout.fileno(), None
    while True:
        if ended_at is None and process.poll() is not None:
            ended_at = time.monotonic()
        if stopper and ended_at is None:
            stopper.poll()
        data = os.read(pipe, 65536) if select.select([pipe], [], [], 0.2 if ended_at is None else 0)[0] else None
        if data:
            output.feed(data)
        if ended_at is not None and (not data or time.monotonic() - ended_at > 1):
            output.finish()
            return
        if data == b"":
            time.sleep(0.02)


def _start(command: list[str], folder: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=folder
    )


def _image_package_folders() -> list[str]:
    """Returns this Python's site-packages, and the folders that their .pth files add."""
    site_packages = site.getsitepackages()
    return list(itertools.dropwhile(lambda folder: folder not in site_packages, sys.path))


def _inherit_image_packages(site_packages: Path) -> None:
    """Lets the environment import the image's packages, after its own."""
    # pip hides from an isolated build the folders that are listed as bare paths. It would miss one that only a line
    # of code adds, and build with the image's setuptools.
    lines = _image_package_folders()
    # These add no further folder. They run the import hooks of the image's .pth files, as editable installs need.
    lines += [f"import site; site.addsitedir({folder!r})" for folder in site.getsitepackages()]
    (site_packages / "image.pth").write_text("".join(f"{line}\n" for line in lines))


def _put_pip_cuda_libraries_first(plan: Plan) -> None:
    """Puts the CUDA libraries that pip has installed first on LD_LIBRARY_PATH.

    cuDNN loads its parts by name, and fails if the image's library path gives it parts of another version. The rest of
    the path stays, because NCCL finds the EFA plugin through it.
    """
    in_environment = Path(plan.environment).glob("lib/python*/site-packages") if plan.environment else ()
    libraries: dict[str, str] = {}
    for packages in (*in_environment, *map(Path, _image_package_folders())):
        for folder in sorted(packages.glob("nvidia/*/lib")):
            # A library in the environment hides the image's version of it, as it does for an import.
            libraries.setdefault(folder.parent.name, str(folder))
    if libraries:
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [*libraries.values(), os.environ.get("LD_LIBRARY_PATH")]))


def _raise_open_files_limit() -> None:
    """Raises the soft limit on open files.

    Since Docker 29 a container starts with 1,024, too few for data loaders that pass tensors as file descriptors.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        # macOS, where the sandbox may run, allows less than its hard limit says.
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _enter_environment(plan: Plan) -> None:
    """Gives this process the job's limits, variables and secrets, which its children inherit."""
    _raise_open_files_limit()
    # This precedes the job's own variables, so that an LD_LIBRARY_PATH among them arrives as it was given.
    _put_pip_cuda_libraries_first(plan)
    os.environ["PYTHONUNBUFFERED"] = "1"
    if plan.efa and plan.nodes > 1 and "NCCL_DEBUG" not in plan.variables:
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET")
    os.environ.update(plan.variables)
    os.environ.update(json.load(sys.stdin))
    if plan.environment:
        os.environ.update(VIRTUAL_ENV=plan.environment, PATH=f"{plan.environment}/bin:{os.environ.get('PATH', '')}")


def prepare(folder: Path, plan: Plan) -> int:
    """Installs requirements.txt unless that is already done, checks that there is PyTorch, and returns the status."""
    _enter_environment(plan)
    output = Output(folder, plan, "[pip]")
    if plan.environment and not Path(plan.environment, ENVIRONMENT_DONE).exists():
        # The environment sees the image's packages, including PyTorch and pip. It gets its own pip only if the image
        # has none, because Ubuntu's Python cannot install one.
        venv.create(plan.environment, clear=True, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
        (packages,) = Path(plan.environment).glob("lib/python*/site-packages")
        _inherit_image_packages(packages)
        options = ["--disable-pip-version-check", "--no-input", "--no-cache-dir", "--progress-bar", "off"]
        pip = _start([plan.python, "-m", "pip", "install", *options, "-r", "requirements.txt"], plan.code)
        _follow(pip, output)
        if pip.returncode:
            return 1
        Path(plan.environment, ENVIRONMENT_DONE).touch()
    built = plan.environment and any(Path(plan.environment).glob("lib/python*/site-packages/torch"))
    if not built and importlib.util.find_spec("torch") is None:
        output.write("PyTorch is not installed. Add torch to requirements.txt, or give an --image that has it.")
        return 1
    return 0


def _check_efa(output: Output) -> None:
    """Checks that libfabric has the EFA provider. A container has its own libfabric, which the boot did not check."""
    tool = shutil.which("fi_info") or shutil.which("/opt/amazon/efa/bin/fi_info")
    if tool is None:
        output.write("warning: fi_info was not found, so this image may lack the EFA software")
    elif subprocess.run([tool, "-p", "efa"], capture_output=True, check=False).returncode:
        output.warn_of_tcp("`fi_info -p efa` finds no EFA provider")


def node(folder: Path, plan: Plan) -> NoReturn:
    """Replaces this process with torchrun, which starts this node's workers."""
    _enter_environment(plan)
    if plan.efa and plan.nodes > 1:
        _check_efa(Output(folder, plan, _OWN_LABEL))
    options = {
        "nnodes": plan.nodes,
        "node_rank": plan.node_rank,
        "nproc_per_node": plan.processes,
        "master_addr": plan.address,
        "master_port": plan.port,
        "max_restarts": 0,
    }
    # The script's arguments stay in the plan, since torchrun would read a `$` in them as its own.
    worker = [plan.python, "-I", "-S", str(folder / "launcher.py"), "worker", str(folder), plan.python]
    torchrun = [plan.python, "-m", "torch.distributed.run", *(f"--{k}={v}" for k, v in options.items()), "--no_python"]
    with Path(os.devnull).open("rb") as nothing, (folder / TORCHRUN_OUTPUT).open("ab") as log:
        for descriptor, file in enumerate((nothing, log, log)):
            os.dup2(file.fileno(), descriptor)
    os.chdir(folder)
    # With no process in between, a signal from systemd or Docker reaches torchrun, which lets the ranks save.
    os.execv(plan.python, [*torchrun, *worker])


def worker(folder: Path, plan: Plan) -> int:
    """Runs the script as one rank, records how it ended, and returns the status that torchrun is to see."""
    # gpuyard signals only the script, so a signal that arrives here is someone else's. torchrun and systemd signal
    # the whole process group, so the script gets it too. This process must survive to record the end.
    received: list[str] = []
    for ending in _ENDING_SIGNALS:
        signal.signal(ending, lambda number, _: received.append(signal.Signals(number).name))
    rank = int(os.environ["RANK"])
    output = Output(folder, plan, f"[rank {rank}]")
    script = _start([sys.argv[3], *plan.command], plan.code)
    _follow(script, output, stopper := _Stopper(script, folder / STOP))
    status, signalled, now = script.returncode, stopper.asked_at is not None, time.time()
    # The rank with the real error prints it first, though it may be the last to finish shutting down.
    at = output.last_at if now - output.last_at < 30 else now
    # These signals are never caused by another rank's failure, so the failure is dated back: the other ranks see the
    # sockets close before this process sees the script end.
    if status < 0 and -status not in (signal.SIGTERM, signal.SIGABRT):
        at = now - 30
    record = {
        "rank": rank,
        "status": status,
        "signalled": signalled,
        "outside_signal": received[0] if received else None,
        "at": at,
        "lines": list(output.last_lines),
    }
    partial = folder / f".{EXIT_PREFIX}{rank}"
    with partial.open("w") as file:
        json.dump(record, file)
        # The record is synced to disk, because the agent reads it again after a reboot.
        file.flush()
        os.fsync(file.fileno())
    partial.replace(folder / f"{EXIT_PREFIX}{rank}")
    # On status 1, torchrun signals the other ranks and kills them after 30 seconds. A stop by gpuyard gives them
    # longer.
    return 0 if signalled or (status == 0 and not received) else 1


def main() -> int:
    folder = Path(sys.argv[2])
    plan = Plan(**json.loads((folder / PLAN).read_text()))
    return {"prepare": prepare, "node": node, "worker": worker}[sys.argv[1]](folder, plan)


if __name__ == "__main__":
    sys.exit(main())
