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

LAPSES_AFTER = 120
_RENEWED_EVERY = 15
_AWS_ERRORS = (OperationError, BotoCoreError, ClientError)
# Not SIGINT, which a command that runs in the background of a script ignores.
_LAPSE_SIGNAL = signal.SIGUSR1


class _Lapsed(BaseException):
    """Ends a command as Ctrl-C does, past every handler that would go on after an error."""


def current_operation(records: Records, now: float) -> Operation | None:
    """`now` is by the system clock."""
    operation = records.get_if_readable(Operation, CLUSTER)
    # One that ends far ahead was written by a wrong clock, and must not stop teardown until then.
    return operation if operation and now < operation.until < now + 10 * LAPSES_AFTER else None


def begin_operation(records: Records, command: str, now: float) -> Operation:
    """To be called under the lease, once no other operation is in force."""
    records.save(operation := Operation(CLUSTER, secrets.token_hex(8), command, now + LAPSES_AFTER))
    return operation


@contextlib.contextmanager
def kept_in_force(records: Records, operation: Operation) -> Iterator[None]:
    """Renews the operation until the block ends, and interrupts the block if it has lapsed, as on a closed laptop."""
    ended, caller = threading.Event(), threading.get_ident()

    def interrupt(number: int, frame: object) -> None:
        if not ended.is_set():
            raise _Lapsed

    def renew() -> None:
        until = operation.until
        # It looks each second, because a wait does not count the time for which the computer was asleep.
        while not ended.wait(1):
            if (now := time.time()) >= until:
                signal.pthread_kill(caller, _LAPSE_SIGNAL)
                return
            if now >= until - LAPSES_AFTER + _RENEWED_EVERY:
                with contextlib.suppress(*_AWS_ERRORS):
                    records.save(replace(operation, until=now + LAPSES_AFTER))
                    until = now + LAPSES_AFTER

    earlier_handler = signal.signal(_LAPSE_SIGNAL, interrupt)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    except _Lapsed:
        raise OperationError(
            f"`gpuyard {operation.command}` was out of touch with AWS for so long that others may have changed the "
            "cluster, so it has stopped. Run it again."
        ) from None
    finally:
        ended.set()
        renewer.join()
        signal.signal(_LAPSE_SIGNAL, earlier_handler)
        # If this fails, the record lapses by itself.
        with contextlib.suppress(*_AWS_ERRORS):
            records.save(replace(operation, until=0))
