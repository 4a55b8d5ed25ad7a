"""Environments on real agents and SageMaker hosts, with the real pip and uv, and an index on loopback."""

import re

import pytest

from tests.support.commands import eventually
from tests.support.jobs import SMALL_TYPE, Yard, patiently
from tests.support.packages import Index, write

pytestmark = pytest.mark.full
REPORT = "python -c \"import plain, compiled; print('versions', plain.version, compiled.version)\"\n"


@pytest.fixture
def index(tmp_path):
    with Index(tmp_path / "index").served() as served:
        served.wheel("plain", "1")
        served.source("compiled", "1")
        yield served


def test_a_replaced_node_gets_the_same_versions_and_setup_runs_once_on_each_node(sandbox, tmp_path, index):
    yard, folder, builds, setups = Yard(sandbox, nodes=2), tmp_path / "job", tmp_path / "builds", tmp_path / "setups"
    write(folder / "requirements.txt", f"--index-url {index.url}\nplain\ncompiled\n")
    write(folder / "run.sh", f"{REPORT}until [ -e {tmp_path}/go ]; do sleep 0.2; done\n")
    options = ("--env", f"BUILD_LOG={builds}", "--setup", f"echo ran | tee -a {setups}")
    yard.run(folder, "--detach", *options, "--", "bash", "run.sh")
    patiently(lambda: yard.output().count("versions 1 1") == 2)
    for name in ("plain", "compiled"):
        index.wheel(name, "2")
    yard.terminate(yard.node(0))
    patiently(lambda: len(re.findall(r"versions \d", yard.output())) == 4)
    write(tmp_path / "go")
    assert (yard.ended().state, yard.output().count("versions 1 1")) == ("succeeded", 4)
    assert (builds.read_text(), setups.read_text()) == ("compiled\n", "ran\n" * 3)
    assert yard.output().count("[setup] ran") == 3

    write(folder / "run.sh", REPORT)
    on_image = ("--image", "registry.example/train:1", "--setup")
    done = yard.run(folder, *on_image, f"pip install -i {index.url} plain compiled", "--", "bash", "run.sh")
    assert done.stdout.count("versions 2 2") == 2

    failed = yard.run(folder, *on_image, "echo the cause; exit 7", "--", "bash", "run.sh", expect=1)
    assert "the cause" in failed.stderr
    assert "the --setup command ended with status 7" in failed.stderr
    assert yard.job.attempts <= 1

    write(folder / "report.py", "import no_such_package")
    yard.run(folder, "--detach", "--", "uv", "run", "report.py")
    assert (yard.ended().attempts, "imports no_such_package" in yard.job.failure.last_lines[-1]) == (1, True)
    eventually(lambda: any("; it saved no checkpoint" in alert for alert in yard.alerts))


def test_sagemakers_hosts_share_one_build_of_a_project_for_uv_run(sandbox, tmp_path, index):
    hosts = {"instance_type": f"ml.{SMALL_TYPE}", "nodes": 2, "usd_per_node_hour": 30}
    yard = Yard(sandbox, compute=None, network=None, teardown={}, sagemaker=hosts)
    project = '[project]\nname = "lab"\nversion = "1"\ndependencies = ["plain", "compiled"]\n'
    write(tmp_path / "job/pyproject.toml", f'{project}[[tool.uv.index]]\nurl = "{index.url}"\ndefault = true\n')
    # The log cannot show which of two hosts' lines came first, because each host's lines are sent in batches.
    setup, setups = f"sleep 3; echo built | tee -a {tmp_path}/setups", f"open('{tmp_path}/setups').read().split()"
    report = f"import plain, compiled; print('versions', plain.version, compiled.version, 'after', len({setups}))"
    write(tmp_path / "job/report.py", report)
    variables = ("--env", f"BUILD_LOG={tmp_path}/builds", "--env", "AWS_PROFILE=only-for-the-job")
    done = yard.run(tmp_path / "job", *variables, "--setup", setup, "--", "uv", "run", "report.py")
    assert (done.stdout.count("[setup] built"), done.stdout.count("versions 1 1")) == (2, 2)
    assert (tmp_path / "builds").read_text() == "compiled\n"
    assert done.stdout.count("versions 1 1 after 2") == 2, "a host did not wait for the other"
