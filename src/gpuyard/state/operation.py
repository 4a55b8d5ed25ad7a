"""Records that a command is changing a cluster's stacks, which takes far longer than the lease lasts.

While the record is in force no release begins, no pool is woken, and other commands that build, start or delete wait.
So what the command has checked under the lease stays true until it has finished.
"""

from __future__ import annotations

import contextlib
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from botocore.exceptions import BotoCoreError, ClientError

from gpuyard.state.records import CLUSTER, Operation
from gpuyard.state.table import Records
from gpuyard.util.errors import OperationError

EXPIRES_AFTER = 120
_RENEWED_EVERY = 15
_AWS_ERRORS = (OperationError, BotoCoreError, ClientError)
# SIGINT would not do, because a command that a script runs in the background ignores it.
_EXPIRY_SIGNAL = signal.SIGUSR1


class _Expired(BaseException):
    """Ends a command as Ctrl-C does. It is no Exception, so that handlers that continue after errors let it pass."""


def current_operation(records: Records, now: float) -> Operation | None:
    """Returns the operation in progress, if any. `now` must come from the system clock."""
    operation = records.get_if_readable(Operation, CLUSTER)
    # An operation that ends far ahead was written by a wrong clock, and must not stop teardown until then.
    return operation if operation and now < operation.until < now + 10 * EXPIRES_AFTER else None


def begin_operation(records: Records, command: str, now: float) -> Operation:
    """Records a new operation. The caller must hold the lease, and have checked that no other is in progress."""
    records.save(operation := Operation(CLUSTER, secrets.token_hex(8), command, now + EXPIRES_AFTER))
    return operation


@contextlib.contextmanager
def kept_in_force(records: Records, operation: Operation) -> Iterator[None]:
    """Renews the operation until the block ends, and interrupts the block if it expires, as when a laptop sleeps."""
    ended, caller = threading.Event(), threading.get_ident()

    def interrupt(number: int, frame: object) -> None:
        if not ended.is_set():
            raise _Expired

    def renew() -> None:
        until = operation.until
        # Check every second, because a longer wait would not count the time for which the computer was asleep.
        while not ended.wait(1):
            if (now := time.time()) >= until:
                signal.pthread_kill(caller, _EXPIRY_SIGNAL)
                return
            if now >= until - EXPIRES_AFTER + _RENEWED_EVERY:
                with contextlib.suppress(*_AWS_ERRORS):
                    records.save(replace(operation, until=now + EXPIRES_AFTER))
                    until = now + EXPIRES_AFTER

    earlier_handler = signal.signal(_EXPIRY_SIGNAL, interrupt)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    except _Expired:
        raise OperationError(
            f"`gpuyard {operation.command}` lost contact with AWS for so long that others may have changed the "
            "cluster, so it has stopped. Run it again."
        ) from None
    finally:
        ended.set()
        renewer.join()
        signal.signal(_EXPIRY_SIGNAL, earlier_handler)
        # If this fails, the record expires by itself.
        with contextlib.suppress(*_AWS_ERRORS):
            records.save(replace(operation, until=0))
