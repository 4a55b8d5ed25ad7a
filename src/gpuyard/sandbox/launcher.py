"""Starts the sandbox's server, runs commands against it, and cleans up afterwards."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from gpuyard.sandbox.settings import Settings, sandbox_environment
from gpuyard.util import codec
from gpuyard.util.clock import Clock
from gpuyard.util.errors import InputError, OperationError

_CLOSED_PORT = 9


class Sandbox:
    """A context manager that runs an emulated AWS account.

    Inside it, `endpoint` is the server's URL, `environment` points a process at that server, and `folder` holds the
    sandbox's files.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.clock = Clock(time.time(), settings.pace)

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="gpuyard-sandbox-"))
        # The server exits and removes the folder when its standard input closes, so it does that even if this process
        # is killed.
        self._server = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "gpuyard.sandbox.server",
                str(self.folder),
                codec.encode(self.settings),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=sandbox_environment(_CLOSED_PORT, self.settings.region, self.clock),
            start_new_session=True,
        )
        assert self._server.stdout is not None
        port = self._server.stdout.readline().strip()
        if not port.isdigit():
            self.__exit__()
            raise OperationError("The sandbox did not start. See its error above.")
        self.endpoint = f"http://127.0.0.1:{int(port)}"
        self.environment = sandbox_environment(int(port), self.settings.region, self.clock) | {
            # The first folder has the sandbox's Session Manager plugin. The last finds `gpuyard`, and a `cdk` installed
            # beside it, without activating a virtual environment.
            "PATH": os.pathsep.join(
                [str(self.folder / "bin"), os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]
            ),
            "GPUYARD_SSH_DIR": str(self.folder / "ssh"),
            "CDK_HOME": str(self.folder / "cdk"),
            "GPUYARD_SANDBOX": str(self.folder),
        }
        return self

    def __exit__(self, *exception: object) -> None:
        self._server.communicate()

    def run(self, command: Sequence[str]) -> int:
        """Runs a command against the sandbox, and returns its exit status as a shell would report it."""
        try:
            process = subprocess.Popen(command, env=self.environment)
        except OSError as error:
            raise InputError(f"Cannot run {command[0]}: {error.strerror}.") from None
        # Ctrl-C is ignored here. The terminal also sends it to the command, which may keep running, as a shell does.
        previous = {
            signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: process.terminate()),
        }
        try:
            status = process.wait()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        return status if status >= 0 else 128 - status
