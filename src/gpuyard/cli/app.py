"""Puts the commands together, and turns their errors into a message and an exit status."""

from __future__ import annotations

import pkgutil
import sys
from typing import Annotated

import typer

from gpuyard import __version__
from gpuyard.cli.commands import PANELS
from gpuyard.cli.output import prepare_streams, say, show
from gpuyard.util.errors import OperationError


def _print_version(wanted: bool) -> None:
    if wanted:
        show(f"gpuyard {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


def build_app(wanted: str | None = None) -> typer.Typer:
    """Builds the app with only the wanted command, since the others would slow its start, or else with all of them."""
    app = typer.Typer(
        help="One typed profile in, a GPU training cluster on AWS out.",
        epilog="Exit status: 0 done, 1 the operation failed, 2 bad input.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    panels = {name: panel for panel, names in PANELS.items() for name in names}
    for name in [wanted] if wanted in panels else panels:
        identifier = name.replace("-", "_")
        command = pkgutil.resolve_name(f"gpuyard.cli.commands.{identifier}:{identifier}")
        # What follows `sandbox COMMAND` is that command's own.
        settings = {"allow_interspersed_args": name != "sandbox"}
        app.command(name, rich_help_panel=panels[name], context_settings=settings)(command)
    return app


def run() -> None:
    """Runs the command in `sys.argv`. An expected error is printed as a message, without a traceback."""
    prepare_streams()
    try:
        build_app(next(iter(sys.argv[1:]), None))(prog_name="gpuyard")
    except OperationError as error:
        say(str(error))
        sys.exit(error.exit_status)
    except Exception as error:
        # This is imported late because it loads boto3, which would double the time that the offline commands take.
        from gpuyard.aws.errors import describe_problem, is_from_aws

        if not is_from_aws(error):
            raise
        say(describe_problem(error))
        sys.exit(1)
