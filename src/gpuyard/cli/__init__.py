"""The `gpuyard` command: arguments and output only."""

import gc


def main() -> None:
    # Imported objects live until exit, and scanning them for garbage would take a tenth of a short command's time.
    gc.disable()
    from gpuyard.cli.app import run

    gc.freeze()
    gc.enable()
    run()
