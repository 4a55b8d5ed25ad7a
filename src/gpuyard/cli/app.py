"""Puts the commands together, and turns their errors into a message and an exit status."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer
from typer.core import TyperGroup

from gpuyard import __version__
from gpuyard.cli.aws_profile import known_profiles, use_aws_profile
from gpuyard.cli.commands import PANELS
from gpuyard.cli.output import prepare_streams, say_error, screen_width, show
from gpuyard.util.errors import InputError, OperationError

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter

# `cost` reaches AWS with --live or --actual.
_NEVER_REACH_AWS = frozenset(PANELS["Offline"]) - {"cost"}
_WIDEST_HELP = 120


def _profile_names(incomplete: str) -> list[str]:
    from botocore.exceptions import ConfigParseError

    try:
        return [name for name in sorted(known_profiles()) if name.startswith(incomplete)]
    except ConfigParseError:
        # A message would land in the middle of the line that the user is typing. The command itself reports the fault.
        return []


AwsProfile = Annotated[
    str | None,
    typer.Option(
        "--aws-profile",
        metavar="NAME",
        help="Use this profile of your AWS configuration, and no credentials from the environment.",
        autocompletion=_profile_names,
    ),
]


def _print_version(context: typer.Context, wanted: bool) -> None:
    # Completion parses the command line too.
    if wanted and not context.resilient_parsing:
        show(f"gpuyard {__version__}")
        raise typer.Exit


def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
    aws_profile: AwsProfile = None,
) -> None:
    if aws_profile is None:
        return
    if context.invoked_subcommand in _NEVER_REACH_AWS:
        raise InputError(f"`gpuyard {context.invoked_subcommand}` uses no AWS account. Leave --aws-profile out.")
    use_aws_profile(aws_profile)


def _with_aws_profile(command: Callable[..., None]) -> Callable[..., None]:
    """Returns the command with `--aws-profile` as its last option."""

    @functools.wraps(command)
    def extended(*, aws_profile: str | None, **arguments: object) -> None:
        if aws_profile is not None:
            use_aws_profile(aws_profile)
        command(**arguments)

    own = inspect.signature(command, eval_str=True)
    option = inspect.Parameter("aws_profile", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=AwsProfile)
    vars(extended)["__signature__"] = own.replace(parameters=[*own.parameters.values(), option])
    return extended


class _Commands(TyperGroup):
    """Lists the commands in `--help` under their headings. Typer's plain help has one list, with its texts cut off."""

    def format_commands(self, ctx: Context, formatter: HelpFormatter) -> None:
        widest = max(map(len, self.commands))
        for heading, names in PANELS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(widest), _summary(self.commands[name].help)) for name in names])


def _summary(description: str | None) -> str:
    return (description or "").partition("\n\n")[0]


def build_app(wanted: str | None = None) -> typer.Typer:
    """Builds the app with only the wanted command, since the others would slow its start, or else with all of them."""
    app = typer.Typer(
        cls=_Commands,
        help="One typed profile in, a GPU training cluster on AWS out.",
        epilog="Exit status: 0 done, 1 the operation failed, 2 bad input.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        # Typer's Rich help leaves a third of 80 columns for the text. It also wraps errors inside a box, even in a
        # pipe, and colours them there on GitHub Actions.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "terminal_width": min(screen_width(), _WIDEST_HELP)},
    )
    app.callback()(_options)
    names = [name for names in PANELS.values() for name in names]
    for name in [wanted] if wanted in names else names:
        identifier = name.replace("-", "_")
        command = pkgutil.resolve_name(f"gpuyard.cli.commands.{identifier}:{identifier}")
        # What follows `sandbox COMMAND` is that command's own.
        settings = {"allow_interspersed_args": name != "sandbox"}
        register = app.command(name, context_settings=settings)
        register(command if name in _NEVER_REACH_AWS else _with_aws_profile(command))
    return app


def run() -> None:
    """Runs the command in `sys.argv`. An expected error is printed as a message, without a traceback."""
    prepare_streams()
    try:
        build_app(next(iter(sys.argv[1:]), None))(prog_name="gpuyard")
    except OperationError as error:
        say_error(str(error))
        sys.exit(error.exit_status)
    except Exception as error:
        # This is imported late because it loads boto3, which would double the time that the offline commands take.
        from gpuyard.aws.errors import describe_problem, is_from_aws

        if not is_from_aws(error):
            raise
        say_error(describe_problem(error))
        sys.exit(1)
