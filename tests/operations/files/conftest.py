import time

import pytest

from gpuyard.cli.output import say
from gpuyard.node.transfer.endpoint import Endpoint
from gpuyard.operations.connect import open_cluster
from gpuyard.state.job_records import Job
from gpuyard.util.clock import Clock
from tests.support.accounts import deploy_assembly, unique_name, without_schedule
from tests.support.commands import aws_in
from tests.support.files import Shell
from tests.support.profiles import pool
from tests.support.templates import variant


@pytest.fixture(scope="session")
def cluster_for_files(shared_sandbox):
    """A parked cluster's name, and clients that all tests share, because making them takes longer than most tests."""
    aws, name = aws_in(shared_sandbox), unique_name()
    deploy_assembly(aws, variant(name=name, compute=[pool("main", start=False)]), without_schedule)
    return aws, name


@pytest.fixture
def handle(cluster_for_files):
    handle = open_cluster(*cluster_for_files, Clock(time.time(), 1000), say)
    handle.bucket = unique_name()
    handle.aws.s3.create_bucket(Bucket=handle.bucket)
    yield handle
    handle.table.delete(Job, "main")


@pytest.fixture
def shell(handle, tmp_path, monkeypatch, capsys):
    """Its current folder is `tmp_path / "here"`."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Shell(handle, monkeypatch, capsys)


@pytest.fixture
def requests(monkeypatch):
    """The requests that have moved files so far. A test may set `before`, which is called with each."""

    class Requests(list):
        def before(self, request):
            pass

        def of(self, operation):
            return [each for each in self if each.operation == operation]

    sent, sign = Requests(), Endpoint.sign

    def note(endpoint, request):
        sent.before(request)
        sent.append(request)
        return sign(endpoint, request)

    monkeypatch.setattr(Endpoint, "sign", note)
    return sent
