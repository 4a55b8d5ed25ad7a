"""Puts the commands together, and turns their errors into a message and an exit status."""

from __future__ import annotations

import importlib
import sys
from typing import Annotated

import typer

from gpuyard import __version__
from gpuyard.cli.output import prepare_streams, say, show
from gpuyard.util.errors import OperationError

_PANELS = {
    "Offline": ("offline", "costing", "advising", "sandbox"),
    "Against an account": ("account", "lifecycle"),
    "Jobs": ("running", "watching"),
}


def _print_version(wanted: bool) -> None:
    if wanted:
        show(f"gpuyard {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


def build_app(wanted: str | None = None) -> typer.Typer:
    """With all commands, or only as far as the wanted one, since the others would slow its start."""
    app = typer.Typer(
        help="One typed profile in, a GPU training cluster on AWS out.",
        epilog="Exit status: 0 done, 1 the operation failed, 2 bad input.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for panel, modules in _PANELS.items():
        for module in modules:
            for command in importlib.import_module(f"gpuyard.cli.{module}").COMMANDS:
                # What follows `sandbox COMMAND` is that command's own.
                settings = {"allow_interspersed_args": module != "sandbox"}
                app.command(rich_help_panel=panel, context_settings=settings)(command)
                if command.__name__ == wanted:
                    return app
    return app


def run() -> None:
    prepare_streams()
    try:
        build_app(next(iter(sys.argv[1:]), None))(prog_name="gpuyard")
    except OperationError as error:
        say(str(error))
        sys.exit(error.exit_status)
    except Exception as error:
        # Imported late, like all of boto3, which would double the time that the offline commands take.
        from gpuyard.aws.errors import describe_problem, is_from_aws

        if not is_from_aws(error):
            raise
        say(describe_problem(error))
        sys.exit(1)
