"""Shows a deploy as one line for each stack. On a terminal, the line of the stack that is being deployed is live."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from gpuyard.cli.output import progress_bars, say
from gpuyard.util.durations import MINUTE
from gpuyard.util.names import STACK_KINDS, Names
from gpuyard.util.wording import count

if TYPE_CHECKING:
    from gpuyard.cluster.stack_progress import StackProgress

# Some CI systems end a job that has printed nothing for ten minutes, and Lustre can take longer than that.
_LONGEST_SILENCE = 5 * MINUTE


class StackLines:
    """Implements `cluster.stack_progress.ProgressDisplay` on standard error, for one command."""

    def __init__(self) -> None:
        self._ended: set[str] = set()

    @contextlib.contextmanager
    def showing(self) -> Iterator[Callable[[Sequence[StackProgress]], None]]:
        from rich.progress import SpinnerColumn, TimeElapsedColumn

        # A first deploy runs the CDK CLI twice, and the second run finds the base stack unchanged.
        ended_earlier, said, said_at = set(self._ended), set[str](), time.monotonic()
        active: StackProgress | None = None

        def show(stacks: Sequence[StackProgress]) -> None:
            nonlocal said_at, active
            # The width allows for every kind of stack, so that the lines of two runs are aligned.
            width = max(len(Names(stacks[0].name.rpartition("-")[0]).stack(kind)) for kind in STACK_KINDS)
            for stack in stacks:
                if stack.phase == "unchanged" and stack.name in ended_earlier:
                    continue
                for line in (line for line in _lasting_lines(stack, width) if line not in said):
                    say(line)
                    said.add(line)
                    said_at = time.monotonic()
            self._ended.update(stack.name for stack in stacks if stack.has_ended)
            active = next((stack for stack in stacks if stack.is_active), None)
            live_line = _live_line(active, width) if active else "CDK is uploading assets and preparing changes"
            bars.update(task, description=live_line)
            if bars.disable and time.monotonic() - said_at > _LONGEST_SILENCE:
                say(live_line)
                said_at = time.monotonic()

        with progress_bars(SpinnerColumn("line"), TimeElapsedColumn()) as bars:
            task = bars.add_task("", total=None)
            try:
                yield show
            except KeyboardInterrupt:
                # The live line is about to be erased, and it would seem that nothing had begun.
                if active:
                    say(f"{active.name} is still {active.phase}. CloudFormation goes on without this command.")
                raise


def _live_line(stack: StackProgress, width: int) -> str:
    done = {"creating": f"{len(stack.done)}/{stack.resources}", "updating": f"{len(stack.done)} done"}
    waiting_for = next(iter(stack.working.values()), "").removeprefix("AWS::")
    return "  ".join(filter(None, [f"{stack.name:{width}}", stack.phase, done.get(stack.phase), waiting_for]))


def _lasting_lines(stack: StackProgress, width: int) -> Iterator[str]:
    """Yields the lines that stay on the screen. A failure's cause comes at once, since a rollback can take long."""
    start = f"{stack.name:{width}}  {stack.phase:9}"
    minutes, seconds = divmod(round(stack.latest_at - stack.began_at), MINUTE)
    length = f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"
    if stack.phase in ("rolling back", "failed") and stack.failures:
        yield f"error: {stack.name}: {next(iter(stack.failures.values()))}"
    if stack.rollback_failure:
        yield f"error: {stack.name} could not be rolled back (`gpuyard status` has the fix): {stack.rollback_failure}"
    if stack.phase in ("created", "updated"):
        resources = f"{count(len(stack.done), 'resource')} " if stack.done else ""
        yield f"{start}  {resources}in {length}"
        for failure in stack.failures.values():
            yield f"warning: {stack.name} could not delete a resource, which may still bill: {failure}"
    elif stack.has_ended:
        yield f"{start}  after {length}" if stack.phase == "failed" else start.rstrip()
