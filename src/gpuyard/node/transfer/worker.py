"""A transfer worker: it sends the requests that the agent has signed, each in a thread with a connection of its own.

It imports only the standard library, so that as a process it starts quickly and stays small.
"""

from __future__ import annotations

import contextlib
import pickle
import queue
import socket
import sys
import threading
import time
from typing import Any

from gpuyard.node.transfer.connection import S3Connection
from gpuyard.node.transfer.messages import OnMoved, Response, SignedRequest

# A thread that is still connecting cannot be interrupted, but it does nothing more once it has connected.
_STOP_SECONDS = 0.5


def send_message(channel: socket.socket, message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    channel.sendall(len(data).to_bytes(4, "big") + data)


def receive_messages(channel: socket.socket, buffer: bytearray) -> list[Any]:
    """Reads once, and returns the messages that are now complete. Raises EOFError if the other side has gone."""
    try:
        data = channel.recv(65536)
    except ConnectionError:
        data = b""
    if not data:
        raise EOFError
    buffer += data
    messages = []
    while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4], "big")):
        messages.append(pickle.loads(buffer[4:end]))
        del buffer[:end]
    return messages


def serve(channel: socket.socket, thread_count: int, timeout: float, on_moved: OnMoved | None = None) -> None:
    """Answers each list of (number, request) with (number, response or error), until the agent closes the channel."""
    requests: queue.SimpleQueue[tuple[int, SignedRequest] | None] = queue.SimpleQueue()
    threads: dict[threading.Thread, S3Connection] = {}
    sending, buffer = threading.Lock(), bytearray()

    def work(connection: S3Connection) -> None:
        with contextlib.closing(connection), contextlib.suppress(OSError):
            for number, request in iter(requests.get, None):
                outcome: Response | Exception
                try:
                    outcome = connection.exchange(request)
                except Exception as error:
                    outcome = error
                with sending:
                    send_message(channel, (number, outcome))

    with contextlib.suppress(EOFError):
        while True:
            for numbered in (each for batch in receive_messages(channel, buffer) for each in batch):
                requests.put(numbered)
                if len(threads) < thread_count:
                    connection = S3Connection(timeout, on_moved)
                    thread = threading.Thread(target=work, args=[connection], name="transfer", daemon=True)
                    thread.start()
                    threads[thread] = connection
    for connection in threads.values():
        connection.interrupt()
        requests.put(None)
    deadline = time.monotonic() + _STOP_SECONDS
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    with sending:
        channel.close()


if __name__ == "__main__":
    serve(socket.socket(fileno=sys.stdin.fileno()), int(sys.argv[1]), float(sys.argv[2]))
