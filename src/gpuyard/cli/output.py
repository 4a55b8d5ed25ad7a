"""All that a command prints. Reports go to standard output; messages, progress and questions go to standard error.

Text from users, jobs, nodes and AWS can hold a terminal's control codes, so every function here spells those out.
"""

from __future__ import annotations

import io
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence

from gpuyard.profile.findings import printable
from gpuyard.runtime.contract import GPUYARD_LINE_PREFIX
from gpuyard.util.errors import DeclinedError, InputError

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;:]*m")


def prepare_streams() -> None:
    """A cron job or a CI system may leave any of them closed, or in an encoding that has no bars."""
    # In this order, each gets the descriptor that is missing, and child processes inherit it.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            os.set_inheritable(descriptor := os.open(os.devnull, os.O_RDWR), True)
            setattr(sys, name, os.fdopen(descriptor, mode))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # By lines, so that a closed pipe shows within the command, and not as Python exits.
        sys.stdout.reconfigure(line_buffering=True, errors="replace")


def _printable_lines(text: str) -> str:
    return "\n".join(printable(line) for line in text.split("\n"))


def say(message: str, end: str = "\n") -> None:
    try:
        print(_printable_lines(message), end=end, file=sys.stderr, flush=True)
    except OSError:
        # That nobody listens any more must not stop a park or a destroy half way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def print_json(report: object, *, one_line: bool = False) -> None:
    print(json.dumps(report, indent=None if one_line else 2), flush=True)


def show(report: str, *, replacing: bool = False) -> None:
    """Prints a report. With `replacing`, it takes the place of the previous one on a terminal."""
    if replacing and sys.stdout.isatty():
        from rich.console import Console

        Console().clear()
    print(_printable_lines(f"{report}\n" if replacing else report), flush=True)


def print_job_lines(lines: Iterable[str]) -> None:
    """Prints a job's own lines to standard output, and gpuyard's remarks on the job to standard error."""
    for line in lines:
        if line.startswith(GPUYARD_LINE_PREFIX):
            say(line)
        else:
            # Tabs are kept, since scripts print tables with them.
            print("\t".join(printable(part) for part in without_colours(line).split("\t")), flush=True)


def without_colours(line: str) -> str:
    """Many libraries colour their output, which would be hard to read with the codes spelt out."""
    return _COLOUR_CODE.sub("", line)


def table(rows: Iterable[Sequence[object]], indent: str = "") -> str:
    """Aligned and never wrapped, so that an id or a command can be copied whole."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells)
    return "\n".join(f"{indent}{line}".rstrip() for line in lines)


def confirm(question: str, *, yes: bool) -> None:
    if yes:
        return
    say(f"{question} [y/N] ", end="")
    answer = sys.stdin.readline()
    if not answer:
        raise InputError("\nThere was no answer, so nothing was changed. Give --yes to go ahead without one.")
    if answer.strip().lower() not in ("y", "yes"):
        raise DeclinedError("Nothing was changed.")
