"""The `cp` command."""

from __future__ import annotations

import functools
import signal
import sys
from typing import Annotated

import typer

from gpuyard.cli.arguments import Region, Yes, open_named_cluster
from gpuyard.cli.output import say
from gpuyard.cli.terminal import Terminal
from gpuyard.util.errors import OperationError
from gpuyard.util.wording import count

_INTERRUPTED = 128 + signal.SIGINT


def cp(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A file or a folder: a local path, CLUSTER:checkpoints/PATH or CLUSTER:work/PATH."
        ),
    ],
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="What it becomes. With a final slash, the folder that it goes into.")
    ],
    now: Annotated[bool, typer.Option("--now", help="Do not wait for Lustre to export or import the files.")] = False,
    region: Region = None,
    yes: Yes = False,
) -> None:
    """Copy files to or from a cluster. It needs no node, and continues where it was interrupted."""
    from gpuyard.cli.copy_bars import copy_bar
    from gpuyard.cli.reports.files import outcome_text, usage_text
    from gpuyard.operations.cp import Copy
    from gpuyard.operations.files.places import parse_place
    from gpuyard.operations.files.writers import await_import

    open_cluster = functools.cache(lambda cluster: open_named_cluster(cluster, region))
    places = parse_place(source), parse_place(target)
    copy = Copy(*places, open_cluster, Terminal(yes), copy_bar, at_once=now, is_attended=sys.stdin.isatty())
    try:
        copy.run()
    except KeyboardInterrupt:
        say("Interrupted. Run the same command to continue.")
        raise typer.Exit(_INTERRUPTED) from None
    finally:
        if text := outcome_text(copy):
            say(text)
    if problems := copy.outcome.problems:
        raise OperationError(f"{count(len(problems), 'file')} could not be copied. The same command copies only those.")
    if text := usage_text(copy):
        say(text)
    if copy.target_cluster and copy.outcome.copied and not now:
        await_import(copy.target_cluster)
