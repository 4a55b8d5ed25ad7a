"""The CDK app for a checkout: `cdk deploy --all -c profile=FILE`."""

import importlib.util
import os
import sys
from pathlib import Path

if importlib.util.find_spec("gpuyard_stacks") is None:
    # cdk.json can name only `python3`, which is not the project's interpreter unless .venv is active.
    environment = Path(__file__).parent.absolute() / ".venv"
    python = environment / "bin" / "python"
    if not python.exists() or Path(sys.prefix) == environment:
        sys.exit("gpuyard is not installed. Run scripts/install, then try again.")
    os.execv(python, [str(python), "-m", "gpuyard_stacks"])

from gpuyard_stacks.__main__ import main

main()
