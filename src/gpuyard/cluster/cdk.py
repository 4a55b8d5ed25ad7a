"""Runs the CDK app and the CDK CLI, as child processes."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from gpuyard import CDK_CLI_VERSION
from gpuyard.util.errors import InputError, OperationError


def synthesize(profile_file: Path, out: Path) -> list[str]:
    """Writes a profile's cloud assembly to `out`, and returns the names of its stacks."""
    if not shutil.which("node"):
        raise OperationError("The AWS CDK needs Node.js, and `node` is not on the path. Install Node.js 22 or later.")
    _clear_earlier_assembly(out)
    context = {"profile": str(profile_file.absolute()), "gpuyard:warningsShown": True}
    environment = {**os.environ, "CDK_OUTDIR": str(out.absolute()), "CDK_CONTEXT_JSON": json.dumps(context)}
    # Without -P, a folder called `constructs` in the working directory would hide the library.
    app = subprocess.run([sys.executable, "-P", "-m", "gpuyard_stacks"], env=environment, stdout=2, check=False)
    if app.returncode == InputError.exit_status:
        raise InputError("The profile cannot be deployed, for the reason above.")
    if app.returncode:
        raise OperationError("Synthesis failed; CDK's message is above.")
    return _stacks_in(out)


def _stacks_in(assembly: Path) -> list[str]:
    artifacts = json.loads((assembly / "manifest.json").read_bytes())["artifacts"]
    return [name for name, artifact in artifacts.items() if artifact["type"] == "aws:cloudformation:stack"]


def _clear_earlier_assembly(out: Path) -> None:
    """Deletes an earlier assembly's templates, so that a removed stack's is not mistaken for a current one."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        if (out / "cdk.out").is_file() and (out / "manifest.json").is_file():
            for stack in _stacks_in(out):
                for ending in ("template", "assets", "metadata"):
                    (out / f"{Path(stack).name}.{ending}.json").unlink(missing_ok=True)
        elif any((out / name).exists() for name in ("manifest.json", "tree.json", "cdk.out")):
            raise InputError(f"{out} has files of yours that the assembly would overwrite. Give --out a new folder.")
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot write the assembly to {out}: {error}. Give --out another folder.") from None


def _version(text: str) -> tuple[int, ...]:
    """Parses the version at the start of a line of `text`. If there is none, the result is below every version."""
    found = re.search(r"^(\d+)\.(\d+)\.(\d+)", text, re.MULTILINE)
    return tuple(map(int, found.groups())) if found else ()


def _installed_version(cdk: str, folder: Path) -> tuple[int, ...]:
    try:
        answer = subprocess.run([cdk, "--version"], cwd=folder, capture_output=True, text=True, check=False)
    except OSError:
        return ()
    return _version(answer.stdout)


def find_cli(assembly: Path) -> list[str]:
    """Returns the command for a CDK CLI that can read the assembly: an installed one if new enough, or else npx."""
    needed = json.loads((assembly / "manifest.json").read_bytes()).get("minimumCliVersion", CDK_CLI_VERSION)
    installed = (shutil.which("cdk"), shutil.which("cdk", path=Path(sys.executable).parent))
    for cdk in dict.fromkeys(str(Path(found).absolute()) for found in installed if found):
        if _installed_version(cdk, assembly) >= _version(needed):
            return [cdk]
    if npx := shutil.which("npx"):
        # An aws-cdk-lib that is newer than gpuyard can need a newer CLI than the one that gpuyard was tested with.
        return [npx, "--yes", f"aws-cdk@{max(needed, CDK_CLI_VERSION, key=_version)}"]
    raise OperationError(
        f"Deploying needs the CDK CLI {needed} or later, and neither that nor `npx` is on the path. "
        f"Install Node.js 22 or later with npm, or run `npm install --global aws-cdk@{needed}`."
    )


def deploy_assembly(assembly: Path, region: str, stacks: Sequence[str] = ()) -> None:
    """Deploys the named stacks, or all of them."""
    selection = [*stacks, "--exclusively"] if stacks else ["--all"]
    command = [*find_cli(assembly), "deploy", *selection, "--app", str(assembly), "--require-approval", "never"]
    environment = {**os.environ, "AWS_REGION": region}
    # The CLI runs in the assembly's folder, so that another project's cdk.json cannot apply.
    if subprocess.run(command, cwd=assembly, env=environment, stdout=2, check=False).returncode:
        raise OperationError("The deploy failed; CDK's message is above. Fix the cause and deploy again.")
