"""Writes the golden files in format_1/ with the released code: `python -m tests.released.generate`.

It installs the release from the git history, and runs itself again in that environment. The files describe what users
already have, so run it only to pin something more, and never to make a failing test pass.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.released.release import GOLDEN, ROOT, install_release


def _reports(example):
    from gpuyard.sandbox.launcher import Sandbox
    from gpuyard.sandbox.settings import Settings
    from tests.released.modules import aws_clients
    from tests.released.reports import all_reports

    with Sandbox(Settings(max_nodes=0)) as sandbox, mock.patch.dict(os.environ, sandbox.environment, clear=True):
        text = json.dumps(all_reports(aws_clients.Aws("us-east-1"), example))
    # The sandbox draws its image ids at random.
    return json.loads(re.sub(r"ami-\w{17}", "ami-0123456789abcdef0", text))


def _sample_profiles():
    source = Path(sys.prefix).with_name("source")
    files = [*sorted(source.glob("profiles/*.yaml")), source / "examples/demo.yaml"]
    return {file.name: file.read_text(encoding="utf-8") for file in files}


def write_files(folder):
    """Runs under the release, so gpuyard is imported only here."""
    import gpuyard
    from tests.released import interface, reports, stored
    from tests.released.example_cluster import example_cluster

    assert Path(gpuyard.__file__).is_relative_to(sys.prefix), "this is today's code, and not the release"
    files = {
        "records": stored.records(),
        "documents": stored.documents(),
        "stored_types": stored.stored_types(),
        "stored_profile": stored.stored_profile(),
        "example_cluster": example_cluster(),
        "reports": _reports(example_cluster()),
        "report_types": reports.report_types(),
        "commands": interface.commands(),
        "rule_names": interface.rule_names(),
        "profile_choices": interface.profile_choices(),
        "sample_profiles": _sample_profiles(),
        "job_contract": interface.job_contract(),
        "exported_names": interface.exported_names(),
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def generate(folder):
    with tempfile.TemporaryDirectory(prefix="gpuyard-release-") as temporary:
        python = install_release(Path(temporary)) / "python"
        subprocess.run([python, "-m", "tests.released.generate", "--write", folder], cwd=ROOT, check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write_files(Path(sys.argv[2]))
    else:
        generate(GOLDEN)
