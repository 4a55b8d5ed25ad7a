"""Stands in for the Session Manager plugin, with the same arguments and the same messages on standard output.

The sandbox's StreamUrl is either `tcp://127.0.0.1:PORT`, or `exec:` and a command as JSON. The script imports nothing
from gpuyard, so that it starts quickly.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
from urllib.parse import urlsplit

_VERSION = "1.2.650.0"
_CHUNK_BYTES = 64 * 1024


def _send_input(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while chunk := os.read(0, _CHUNK_BYTES):
            connection.sendall(chunk)
    # The real plugin, too, ends with its input, and does not wait for the other side.
    os._exit(0)


def _relay(port: int) -> None:
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_send_input, args=(connection,), daemon=True).start()
        while chunk := connection.recv(_CHUNK_BYTES):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()


def main(arguments: list[str]) -> None:
    if arguments in ([], ["--version"]):
        print(_VERSION)
        return
    answer, _region, operation, _profile, request, _endpoint = arguments
    if operation != "StartSession" or "Target" not in json.loads(request):
        sys.exit("Invalid Operation")
    session = json.loads(os.environ.pop(answer) if answer.startswith("AWS_SSM_START_SESSION_RESPONSE") else answer)
    print(f"\nStarting session with SessionId: {session['SessionId']}", flush=True)
    if session["StreamUrl"].startswith("exec:"):
        command = json.loads(session["StreamUrl"].removeprefix("exec:"))
        os.execve(command[0], command, {"TERM": os.environ.get("TERM", "dumb")})
    _relay(urlsplit(session["StreamUrl"]).port)
    with contextlib.suppress(OSError):
        os.write(1, f"\n\nExiting session with sessionId: {session['SessionId']}.\n\n".encode())
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1:])
