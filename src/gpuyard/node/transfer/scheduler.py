"""Decides which request is sent next, and which is sent again. It runs in the caller's thread."""

from __future__ import annotations

import heapq
import itertools
import random
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from botocore.exceptions import HTTPClientError

from gpuyard.node.transfer.endpoint import Endpoint, Request, error_in, is_transient
from gpuyard.node.transfer.messages import NetworkError, OnMoved, Response, SignedRequest
from gpuyard.node.transfer.pool import Pool

# The steps of one file's transfer. Each yields requests that may run at once, and gets their responses in order, or has
# the first error raised in it. The last returns the object's ETag.
Steps = Generator[Iterable[Request], list[Response], str]

_CHECK_SECONDS = 0.1
_FIRST_PAUSE_SECONDS = 0.1


@dataclass(frozen=True)
class Timeouts:
    """How many seconds a connection may be silent, a request is retried, and failed uploads are cleaned up for."""

    silence: float = 20
    retries: float = 60
    cleanup: float = 5


@dataclass
class _File:
    """A file that is under way, and its current step."""

    index: int
    steps: Steps
    requests: Iterator[Request] = field(default_factory=lambda: iter(()))
    upcoming: Request | None = None
    responses: dict[int, Response] = field(default_factory=dict)
    running: int = 0
    error: Exception | None = None


@dataclass
class _Call:
    """A request that is being sent, or that is waiting to be sent again."""

    file: _File
    request: Request
    signed: SignedRequest | None = None
    failures: int = 0
    failing_since: float = 0


class Scheduler:
    """Keeps a pool's connections busy with the steps of many files, and reports each file's ETag or error.

    A request keeps its place while it waits for a retry, so the load on S3 falls when S3 asks for that. If one has
    failed for the whole of `timeouts.retries`, and no other has succeeded meanwhile, S3 is taken to be out of reach,
    and the remaining files get that error without being tried.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        sizes: Sequence[int],
        timeouts: Timeouts,
        report: Callable[[int, str | Exception], None],
        on_moved: OnMoved | None = None,
    ) -> None:
        self._endpoint, self._timeouts, self._report = endpoint, timeouts, report
        self._pool = Pool(sizes, timeouts.silence, on_moved)
        self._files: dict[int, _File] = {}
        self._ready: deque[_File] = deque()
        self._calls: dict[int, _Call] = {}
        self._numbers = itertools.count()
        self._retries: list[tuple[float, int]] = []
        self._succeeded_at = float("-inf")
        self._outage: Exception | None = None

    def run(self, files: Iterable[Steps], check_wanted: Callable[[], None]) -> None:
        """Transfers the files. Nothing of the transfer is still running when this returns or raises."""
        waiting, check_at = enumerate(files), float("-inf")
        try:
            while True:
                if (now := time.monotonic()) >= check_at:
                    check_wanted()
                    check_at = time.monotonic() + _CHECK_SECONDS
                while self._retries and (self._retries[0][0] <= now or self._outage):
                    self._send(heapq.heappop(self._retries)[1])
                has_more = self._fill(waiting, check_at)
                if self._calls:
                    wake_at = min(check_at, self._retries[0][0]) if self._retries else check_at
                    for number, outcome in self._pool.collect(wake_at - time.monotonic()):
                        self._receive(number, outcome)
                elif not has_more:
                    return
        finally:
            self._pool.close()
            for file in self._files.values():
                file.steps.close()

    def _fill(self, waiting: Iterator[tuple[int, Steps]], until: float) -> bool:
        """Starts requests while the pool has room, and returns whether any may be left to start.

        The files take turns, because a file system lets only one writer at a time into a file.
        """
        while len(self._calls) < self._pool.capacity:
            if len(self._files) < self._pool.capacity and (new := next(waiting, None)):
                self._files[new[0]] = file = _File(*new)
                self._advance(file, is_first=True)
            if self._ready:
                self._start_request(self._ready.popleft())
            elif len(self._files) == self._pool.capacity or not new:
                return False
            if time.monotonic() >= until:
                break
        return True

    def _start_request(self, file: _File) -> None:
        assert file.upcoming is not None
        self._calls[number := next(self._numbers)] = _Call(file, file.upcoming)
        file.running += 1
        file.upcoming = None if file.error else next(file.requests, None)
        if file.upcoming:
            self._ready.append(file)
        self._send(number)

    def _advance(self, file: _File, *, is_first: bool = False) -> None:
        """Begins the file's next step, or reports the file if it has no more."""
        outcome: str | Exception
        try:
            if is_first:
                requests = next(file.steps)
            elif file.error:
                requests = file.steps.throw(file.error)
            else:
                requests = file.steps.send([file.responses[number] for number in sorted(file.responses)])
        except StopIteration as end:
            outcome = end.value
        except Exception as error:
            # The frames of a traceback would keep a great deal alive when many files fail.
            outcome = error.with_traceback(None)
        else:
            file.requests, file.responses, file.error = iter(requests), {}, None
            file.upcoming = next(file.requests)
            self._ready.append(file)
            return
        del self._files[file.index]
        self._report(file.index, outcome)

    def _send(self, number: int) -> None:
        call = self._calls[number]
        if error := call.file.error or self._outage:
            self._finish(number, error)
            return
        try:
            call.signed = self._endpoint.sign(call.request)
            self._pool.submit(number, call.signed)
        except Exception as error:
            self._fail(number, error, may_retry=is_transient(error))

    def _receive(self, number: int, outcome: Response | Exception) -> None:
        call = self._calls[number]
        assert call.signed is not None
        if isinstance(outcome, NetworkError):
            self._fail(number, HTTPClientError(error=f"{call.signed.route.address[0]}: {outcome}"), may_retry=True)
        elif isinstance(outcome, Exception):
            self._finish(number, outcome)
        elif error := error_in(outcome, call.request.operation):
            self._fail(
                number, error, may_retry=self._endpoint.follow_redirect(call.signed, outcome) or is_transient(error)
            )
        else:
            self._succeeded_at = time.monotonic()
            if call.request.on_success:
                call.request.on_success(outcome)
            self._finish(number, outcome)

    def _fail(self, number: int, error: Exception, *, may_retry: bool) -> None:
        call, now = self._calls[number], time.monotonic()
        call.failing_since, call.failures = call.failing_since if call.failures else now, call.failures + 1
        if may_retry and now - call.failing_since < self._timeouts.retries:
            longest = min(_FIRST_PAUSE_SECONDS * 2 ** (call.failures - 1), self._timeouts.retries / 8)
            heapq.heappush(self._retries, (now + random.uniform(0, longest), number))
            return
        if may_retry and self._succeeded_at < call.failing_since:
            self._outage = error
        self._finish(number, error)

    def _finish(self, number: int, outcome: Response | Exception) -> None:
        file = self._calls.pop(number).file
        file.running -= 1
        if isinstance(outcome, Exception):
            file.error = file.error or outcome
        else:
            file.responses[number] = outcome
        if not file.running and not file.upcoming:
            self._advance(file)
