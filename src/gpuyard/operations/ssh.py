"""SSH to a node through Session Manager, which `shell -- COMMAND`, `forward` and `ssh-config` share.

Before each connection, Run Command lets this computer's key in for two minutes and returns the node's host keys. Unlike
EC2 Instance Connect, that needs nothing on the image beyond the SSM Agent and OpenSSH, and it proves who answers.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuyard.aws import ssm
from gpuyard.aws.clients import Aws
from gpuyard.node.config import CONNECTIONS_FOLDER, SSH_PORT
from gpuyard.util.errors import InputError, OperationError

FOLDER_VARIABLE = "GPUYARD_SSH_DIR"
# A key has this long to log in. A connection that is open outlasts it.
KEY_SECONDS = 120
_HOST_KEY = re.compile(r"^(?:ssh|ecdsa)-[\w-]+ [A-Za-z0-9+/=]+", re.MULTILINE)
# ssh has no way to quote these that means the same in all its options and versions.
_UNQUOTABLE = re.compile(r'["\\]|\$\{')


def require_programs() -> list[str]:
    """Returns the paths of the programs that a connection needs on this computer. Raises if one is missing."""
    paths = [ssm.find_plugin()]
    for name in ("ssh", "ssh-keygen"):
        if (path := shutil.which(name)) is None:
            raise OperationError(f"This needs OpenSSH's client, and `{name}` is not on the path. Install it.")
        paths.append(path)
    return paths


def quotable(text: str) -> str:
    """Returns a path or a name for use in ssh's configuration. Raises if ssh would read it as anything else."""
    if _UNQUOTABLE.search(text) or not text.isprintable():
        raise InputError(
            f"ssh cannot be given {text!r}, because it has a double quote, a backslash, `${{` or a control character. "
            "Use a path or name without them."
        )
    return text


def without_tokens(text: str) -> str:
    """Escapes the percent signs, with which ssh's own tokens begin."""
    return text.replace("%", "%%")


@dataclass(frozen=True)
class KeyFolder:
    """This computer's key, and a file of host keys for each name by which a node has been reached."""

    path: Path

    @classmethod
    def from_environment(cls) -> KeyFolder:
        path = Path(os.environ.get(FOLDER_VARIABLE) or Path.home() / ".gpuyard/ssh").absolute()
        return cls(Path(quotable(str(path))))

    def public_key(self) -> str:
        """Returns the key's public half, and first makes the key if there is none."""
        key = self.path / "key"
        if not key.exists():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A link never replaces a file, so connections that begin together agree on one key.
            with tempfile.TemporaryDirectory(dir=self.path) as new, contextlib.suppress(FileExistsError):
                self._keygen("-q", "-t", "ed25519", "-C", "", "-N", "", "-f", f"{new}/key")
                os.link(f"{new}/key", key)
        return " ".join(self._keygen("-y", "-P", "", "-f", str(key)).split()[:2])

    def _keygen(self, *arguments: str) -> str:
        command = ["ssh-keygen", *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise OperationError(f"ssh-keygen failed: {reason}. Delete {self.path}, and gpuyard makes a new key.")
        return done.stdout

    def trust(self, region: str, host: str, keys: Sequence[str]) -> None:
        """Makes these the only keys that ssh accepts from the host, so that a node's successor raises no alarm."""
        with tempfile.NamedTemporaryFile("w", dir=self.path, delete=False) as file:
            file.writelines(f"* {key}\n" for key in keys)
        Path(file.name).replace(self.path / f"{region}.{host}.known_hosts")

    def ssh_options(self, region: str) -> dict[str, str]:
        """Returns ssh's options for every connection to a node."""
        folder = without_tokens(str(self.path))
        return {
            "IdentityFile": f'"{folder}/key"',
            "IdentitiesOnly": "yes",
            "PreferredAuthentications": "publickey",
            "UserKnownHostsFile": f'"{folder}/{region}.%h.known_hosts"',
            "StrictHostKeyChecking": "yes",
            "UpdateHostKeys": "no",
            # These notice a node that has gone, and keep Session Manager from ending a quiet session.
            "ServerAliveInterval": "30",
        }


def open_tunnel(aws: Aws, instance: str, *, user: str, host: str) -> ssm.Program:
    """Admits this computer's key, and returns the program that carries an SSH connection to the instance.

    `host` is the name that ssh is given, under which it looks up the host keys.
    """
    folder = KeyFolder.from_environment()
    try:
        arguments = shlex.join([user, folder.public_key(), str(KEY_SECONDS), CONNECTIONS_FOLDER])
        script = Path(__file__).with_name("authorize_key.sh").read_text(encoding="utf-8")
        output = ssm.run_script(aws, instance, f"set -- {arguments}\n{script}", comment=f"gpuyard: SSH as {user}")
        folder.trust(aws.region, host, _HOST_KEY.findall(output))
    except OSError as error:
        raise OperationError(
            f"Cannot keep SSH keys in {folder.path}: {error.strerror}. Set {FOLDER_VARIABLE} to another folder."
        ) from None
    return ssm.start_session(aws, instance, "AWS-StartSSHSession", portNumber=str(SSH_PORT))


def ssh_program(aws: Aws, instance: str, *, user: str, flags: Sequence[str], script: str) -> ssm.Program:
    """Returns the ssh command that runs a shell script on the instance. It ignores the user's ssh configuration."""
    _, ssh, _ = require_programs()
    tunnel = open_tunnel(aws, instance, user=user, host=instance)
    options = KeyFolder.from_environment().ssh_options(aws.region) | {
        "ProxyCommand": without_tokens(shlex.join(tunnel.words)),
        "LogLevel": "ERROR",
        "EscapeChar": "none",
    }
    settings = [f"-o{name}={value}" for name, value in options.items()]
    # ssh gives its ProxyCommand to $SHELL, and it is quoted for sh.
    variables = {**tunnel.variables, "SHELL": "/bin/sh"}
    return ssm.Program([ssh, "-F", os.devnull, *settings, *flags, "-l", user, instance, script], variables)
