"""`gpuyard forward`: relays a local port to a node over SSH, and tells the node's agent when a person uses it."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import re
import signal
import socket
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field

from gpuyard.aws.clients import Aws
from gpuyard.aws.ssm import Program
from gpuyard.node.config import CONNECTIONS_FOLDER, JOB_USER
from gpuyard.operations.ssh import ssh_program
from gpuyard.util.errors import InputError, OperationError

# Each takes two file descriptors, of which macOS gives a process 256.
MAX_CONNECTIONS = 100
_CHUNK_BYTES = 64 * 1024
_READY = b"gpuyard-forward-ready\n"
# This runs on the node while the forward lasts, and touches its marker for each line of input. Its input ends when
# gpuyard does, however that happens.
_REPORTER = f"""
set -- $SSH_CONNECTION
marker=${{GPUYARD_ROOT:-}}{CONNECTIONS_FOLDER}/$2
trap 'rm -f "$marker"' EXIT
touch "$marker"
echo {_READY.decode()}
while read -r _; do touch "$marker"; done
"""
_METHOD_AND_PATH = re.compile(rb"[A-Z]+ /[^? ]*")


@dataclass
class PollingFilter:
    """Tells a person's requests from those that a page makes by itself, which come again and again.

    No rate could: an idle JupyterLab sends more in a minute than running a cell does. Two messages are the same if they
    have the same length and, for HTTP, the same method and path apart from digits. So timestamps, random ids and
    WebSocket's masking make no poll look new, and the filter needs to know no application.
    """

    _seen: set[int] = field(default_factory=set)

    def is_new(self, message: bytes) -> bool:
        """Whether nothing like this message from the local side has come before."""
        request = _METHOD_AND_PATH.match(message)
        kind = hash((len(message), re.sub(rb"\d", b"", request[0]) if request else None))
        is_new = kind not in self._seen
        self._seen.add(kind)
        return is_new


def listen_on(port: int) -> socket.socket:
    """Returns a socket that listens on this computer's loopback interface. Raises if the port cannot be had."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        reason = (
            "is in use" if error.errno == errno.EADDRINUSE else f"cannot be opened ({os.strerror(error.errno or 0)})"
        )
        raise InputError(
            f"Port {port} on this computer {reason}. Choose another with --local-port; 0 is any free one."
        ) from None


@dataclass
class _Relay:
    """Copies local connections to and from the Unix socket that ssh forwards."""

    ssh_socket: str
    # The node's port, as messages name it.
    target: str
    report_use: Callable[[], None]
    say: Callable[[str], None]
    _filter: PollingFilter = field(default_factory=PollingFilter)
    _open: int = 0
    _last_problem: str | None = None

    def _complain(self, problem: str) -> None:
        # A page that keeps trying would otherwise fill the terminal.
        if problem != self._last_problem:
            self.say(problem)
        self._last_problem = problem

    def _note_request(self, message: bytes) -> None:
        if self._filter.is_new(message):
            self.report_use()

    def _note_answer(self, message: bytes) -> None:
        self._last_problem = None

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._open += 1
        try:
            if self._open > MAX_CONNECTIONS:
                self._complain(f"A forward takes {MAX_CONNECTIONS} connections at a time, so one was refused.")
            else:
                await self._relay(reader, writer)
        except (OSError, asyncio.CancelledError):
            # ssh has ended, which `_run` reports, or the forward is stopping.
            pass
        finally:
            self._open -= 1
            writer.close()

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        node_reader, node_writer = await asyncio.open_unix_connection(self.ssh_socket)
        asked = asyncio.Event()

        def note_request(message: bytes) -> None:
            asked.set()
            self._note_request(message)

        with contextlib.closing(node_writer):
            sending = asyncio.create_task(_copy(reader, node_writer, note_request))
            answered = await _copy(node_reader, writer, self._note_answer)
            if asked.is_set() and not answered and not sending.done():
                self._complain(f"Nothing answered on {self.target}. Check that the server is running there.")
            await sending


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, note: Callable[[bytes], None]) -> int:
    """Copies one direction of a connection to its end, passes the end on, and returns the number of bytes."""
    total = 0
    try:
        while message := await reader.read(_CHUNK_BYTES):
            total += len(message)
            note(message)
            writer.write(message)
            await writer.drain()
        writer.write_eof()
    except OSError:
        # One side is gone, and closing the other ends the opposite direction too.
        writer.close()
    return total


async def _run(ssh: Program, ssh_socket: str, target: str, listener: socket.socket, say: Callable[[str], None]) -> None:
    # In a session of its own, ssh does not get the terminal's Ctrl-C, which would look like a lost connection.
    process = await asyncio.create_subprocess_exec(
        *ssh.words,
        env={**os.environ, **ssh.variables},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    reports, output = process.stdin, process.stdout
    assert reports is not None
    assert output is not None
    try:
        try:
            await output.readuntil(_READY)
        except asyncio.IncompleteReadError:
            raise OperationError(f"ssh could not connect to {target}. Its error is above.") from None
        relay = _Relay(ssh_socket, target, lambda: reports.write(b"\n"), say)
        server = await asyncio.start_server(relay.serve, sock=listener)
        with contextlib.closing(server):
            say(f"Forwarding http://127.0.0.1:{listener.getsockname()[1]} to {target}. Press Ctrl-C to stop.")
            await process.wait()
        raise OperationError(f"The connection to {target} has ended. Check the node in `gpuyard status`.")
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


def forward_port(aws: Aws, instance: str, port: int, listener: socket.socket, say: Callable[[str], None]) -> None:
    """Forwards the listener's connections to a port of the instance until Ctrl-C or SIGTERM. Raises if ssh ends."""

    async def until_stopped(ssh: Program, ssh_socket: str) -> None:
        task = asyncio.create_task(_run(ssh, ssh_socket, f"port {port} of {instance}", listener, say))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    # The path of a Unix socket may have only about 100 bytes, which $TMPDIR can exceed.
    with tempfile.TemporaryDirectory(prefix="gpuyard-", dir="/tmp") as folder:
        ssh_socket = f"{folder}/forward"
        flags = ["-T", "-oExitOnForwardFailure=yes", "-L", f"{ssh_socket}:localhost:{port}"]
        asyncio.run(until_stopped(ssh_program(aws, instance, user=JOB_USER, flags=flags, script=_REPORTER), ssh_socket))
