"""The CDK app behind `gpuyard synth` and `deploy`: `python -m gpuyard_stacks.batch PROFILE FOLDER ...`.

It synthesizes each profile into the folder that follows it. CDK and its validator take seconds to start, and one
process pays for that once.
"""

from __future__ import annotations

import gc
import importlib
import sys
import threading
from pathlib import Path

from gpuyard.util.errors import OperationError
from gpuyard_stacks import create_app


def _synthesize(file: Path, folder: str) -> None:
    from gpuyard.profile import load_profile
    from gpuyard_stacks.limits import require_small_enough

    profile = load_profile(file)
    try:
        require_small_enough(create_app(profile, outdir=folder).synth())
    except RuntimeError as error:
        # jsii raises this for whatever CDK throws, such as a failed validation.
        raise OperationError(f"CDK cannot synthesize {profile.name}: {error}") from None


def main(arguments: list[str]) -> int:
    """Synthesizes every profile, even after one has failed, and returns the exit status."""
    # Importing CDK mostly waits for Node.js to start, so the profile's modules are imported meanwhile.
    threading.Thread(target=importlib.import_module, args=("aws_cdk",)).start()
    from gpuyard.profile.findings import printable

    status = 0
    for file, folder in zip(arguments[::2], arguments[1::2], strict=True):
        try:
            _synthesize(Path(file), folder)
        except OperationError as error:
            print(*map(printable, str(error).split("\n")), sep="\n", file=sys.stderr)
            status = max(status, error.exit_status)
    return status


if __name__ == "__main__":
    # Importing CDK creates many objects that live until exit, and the garbage collector would scan them repeatedly.
    gc.disable()
    exit_status = main(sys.argv[1:])
    gc.freeze()
    sys.exit(exit_status)
