"""Tests which CDK CLI a deploy uses."""

import contextlib
import json
import sys

import pytest

from gpuyard import CDK_CLI_VERSION
from gpuyard.cli.commands import deploy as deploy_command
from gpuyard.cluster.cdk import deploy_assembly
from gpuyard.util.errors import OperationError
from tests.support.accounts import unique_name
from tests.support.profiles import write_profile


@pytest.fixture
def deploy_with(tmp_path, monkeypatch):
    """Deploys on a machine with only the given programs. Returns the one that deployed, and its first arguments."""

    def deploy(needed, programs):
        for name, version in programs.items():
            program = tmp_path / name
            program.parent.mkdir(exist_ok=True)
            program.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "{version}" || echo {name} "$@" > ran\n')
            program.chmod(0o755)
        (tmp_path / "manifest.json").write_text(json.dumps({"minimumCliVersion": needed}))
        monkeypatch.setenv("PATH", str(tmp_path / "path"))
        monkeypatch.setattr(sys, "executable", str(tmp_path / "venv" / "python"))
        deploy_assembly(tmp_path, "us-east-1")
        return (tmp_path / "ran").read_text().partition(" deploy")[0]

    return deploy


@pytest.mark.parametrize(
    ("needed", "programs", "used"),
    [
        ("2.1100.0", {"path/cdk": "2.1100.0 (build c3b0413)", "venv/cdk": "2.1200.0"}, "path/cdk"),
        ("2.1100.0", {"path/cdk": "2.999.0 (build c3b0413)", "venv/cdk": "2.1200.0"}, "venv/cdk"),
        ("2.1100.0", {"path/cdk": "2.1099.9", "venv/cdk": "1.204.0"}, f"path/npx --yes aws-cdk@{CDK_CLI_VERSION}"),
        ("2.1100.0", {"path/cdk": "another program called cdk"}, f"path/npx --yes aws-cdk@{CDK_CLI_VERSION}"),
        ("2.10000.0", {"path/cdk": CDK_CLI_VERSION}, "path/npx --yes aws-cdk@2.10000.0"),
    ],
)
def test_the_cli_is_one_that_can_read_the_assembly(deploy_with, needed, programs, used):
    assert deploy_with(needed, programs | {"path/npx": ""}) == used


def test_with_only_an_old_cli_the_error_says_what_to_install(deploy_with):
    with pytest.raises(OperationError, match=r"npm install --global aws-cdk@2\.1100\.0"):
        deploy_with("2.1100.0", {"path/cdk": "2.150.0"})


@pytest.mark.usefixtures("aws")
def test_deploy_looks_for_the_cli_before_it_asks_or_changes_anything(tmp_path, monkeypatch):
    def synthesizing(profile_files):
        (out,) = profile_files
        out.mkdir()
        return contextlib.nullcontext(lambda: (out / "manifest.json").write_text("{}"))

    monkeypatch.setattr("gpuyard.operations.deploy.synthesizing", synthesizing)
    monkeypatch.setattr("gpuyard.cli.terminal.confirm", lambda question, **_: pytest.fail(f"It asked: {question}"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(OperationError, match="Deploying needs the CDK CLI"):
        deploy_command.deploy(write_profile(tmp_path, name=unique_name()), skip_preflight=True)
