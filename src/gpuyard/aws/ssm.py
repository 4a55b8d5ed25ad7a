"""Reaches an instance through Systems Manager: scripts through Run Command, and sessions through Session Manager."""

from __future__ import annotations

import json
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from botocore.exceptions import ClientError, WaiterError

from gpuyard.aws.clients import Aws, error_code
from gpuyard.util.errors import OperationError

PLUGIN = "session-manager-plugin"
_PLUGIN_GUIDE = (
    "https://docs.aws.amazon.com/systems-manager/latest/userguide/session-manager-working-with-install-plugin.html"
)
# From this version on, the plugin can take a session's token from a variable, where other users' `ps` cannot see it.
_TOKEN_VARIABLE, _TOKEN_VARIABLE_SINCE = "AWS_SSM_START_SESSION_RESPONSE", (1, 2, 536)
# This is the shortest delivery timeout that Run Command accepts.
_SCRIPT_SECONDS = 30
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Program:
    """A command for this computer, and the variables to add to its environment."""

    words: list[str]
    variables: Mapping[str, str]


def find_plugin() -> str:
    """Returns the path of the Session Manager plugin. Raises if it is not installed."""
    if (path := shutil.which(PLUGIN)) is None:
        raise OperationError(
            f"Connecting to a node needs AWS's Session Manager plugin, and `{PLUGIN}` is not on the path. "
            f"Install it: {_PLUGIN_GUIDE}"
        )
    return path


@contextmanager
def _explaining_absence(instance: str) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if error_code(error) not in ("InvalidInstanceId", "TargetNotConnected"):
            raise
        raise OperationError(
            f"{instance} is not connected to Systems Manager. If it has just started, try again in a minute. "
            "Otherwise its image needs the SSM Agent, and its subnet a route to `ssm` and `ssmmessages`."
        ) from None


def run_script(aws: Aws, instance: str, script: str, *, comment: str) -> str:
    """Runs a short shell script as root, and returns its output. Raises with its error output if it fails."""
    with _explaining_absence(instance):
        command = aws.ssm.send_command(
            InstanceIds=[instance],
            DocumentName="AWS-RunShellScript",
            Parameters={"commands": script.splitlines(), "executionTimeout": [str(_SCRIPT_SECONDS)]},
            TimeoutSeconds=_SCRIPT_SECONDS,
            Comment=comment,
        )["Command"]["CommandId"]
    # The stubs allow only whole seconds, which would add a second to most connections.
    pace: Any = {"Delay": _POLL_SECONDS, "MaxAttempts": 2 * _SCRIPT_SECONDS / _POLL_SECONDS}
    try:
        aws.ssm.get_waiter("command_executed").wait(CommandId=command, InstanceId=instance, WaiterConfig=pace)
    except WaiterError as error:
        last: Any = error.last_response
        if "Error" in last:
            raise ClientError(last, "GetCommandInvocation") from None
        # The agent adds a last line of its own, with the exit status.
        reason = last.get("StandardErrorContent", "").partition("failed to run commands")[0].strip()
        raise OperationError(
            f"{instance}: {reason}"
            if reason
            else f"Run Command got no result from {instance} ({last['StatusDetails']}). Check it in `gpuyard status`."
        ) from None
    return aws.ssm.get_command_invocation(CommandId=command, InstanceId=instance)["StandardOutputContent"]


def start_session(aws: Aws, instance: str, document: str | None = None, **parameters: str) -> Program:
    """Starts a session, and returns the plugin's command that connects its standard input and output to it.

    Without a document, the session is the account's default shell. The plugin is called as the AWS CLI calls it.
    """
    plugin = find_plugin()
    version = subprocess.run([plugin, "--version"], stdin=subprocess.DEVNULL, capture_output=True, check=False).stdout
    request: dict[str, Any] = {"Target": instance}
    if document:
        request |= {"DocumentName": document, "Parameters": {name: [value] for name, value in parameters.items()}}
    with _explaining_absence(instance):
        started = aws.ssm.start_session(**request)
    session = json.dumps({name: value for name, value in started.items() if name != "ResponseMetadata"})
    # The empty word is the AWS profile, which the plugin then takes from the environment.
    rest = [aws.region, "StartSession", "", json.dumps(request), aws.ssm.meta.endpoint_url]
    if tuple(map(int, re.findall(rb"\d+", version))) < _TOKEN_VARIABLE_SINCE:
        return Program([plugin, session, *rest], {})
    return Program([plugin, _TOKEN_VARIABLE, *rest], {_TOKEN_VARIABLE: session})
