"""Tests shell completion, by pressing Tab in a real bash."""

import os
import sys

from tests.support.commands import run
from tests.support.statuses import OnTerminal


def test_bash_completes_commands_options_choices_profiles_and_files(tmp_path):
    (tmp_path / "config").write_text("[profile research]\n")
    (tmp_path / "cluster.yaml").touch()
    home = {"HOME": str(tmp_path), "AWS_CONFIG_FILE": str(tmp_path / "config"), "PS1": "ready>", "INPUTRC": os.devnull}
    with OnTerminal("bash", "--norc", "-i", columns=200, **home) as shell:
        shell.type('cd; gpuyard --install-completion; source ~/.bashrc; echo "set"up\n')
        shell.read(until="setup")
        shell.read(until="ready>")
        shell.type("gpuyard cos\tclu\t--form\tmark\t--aws\tres\t#")
        assert "gpuyard cost cluster.yaml --format markdown --aws-profile research #" in shell.read(until="#")


def test_completion_loads_no_aws_client_and_runs_no_option():
    line = {"_GPUYARD_COMPLETE": "complete_bash", "COMP_WORDS": "gpuyard --version status --wa", "COMP_CWORD": "3"}
    done = run(sys.executable, "-X", "importtime", "-m", "gpuyard", env=os.environ | line)
    assert (done.stdout, "boto" in done.stderr) == ("--watch\n", False)
