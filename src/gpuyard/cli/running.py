"""The commands that start a job. Each imports what it uses, to keep boto3 out of the offline ones."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from gpuyard.cli.arguments import AsJson, Cluster, Region, Yes, find_operator, profile_file, read_profile
from gpuyard.cli.output import confirm, print_json, say, show
from gpuyard.cli.reports import cluster as reports
from gpuyard.cli.reports import jobs as job_reports
from gpuyard.profile import Pool
from gpuyard.util.clock import Clock
from gpuyard.util.errors import InputError, OperationError
from gpuyard.util.wording import count

if TYPE_CHECKING:
    from gpuyard.backends.sagemaker.client import TrainingSubmission
    from gpuyard.cluster.handle import ClusterHandle
    from gpuyard.jobs.request import Request
    from gpuyard.jobs.status import JobStatus

_INTERRUPTED = 130

OnPool = Annotated[str | None, typer.Option("--pool", help="Needed where the cluster has several.")]
Image = Annotated[str | None, typer.Option(help="A container image with PyTorch, instead of requirements.txt.")]
ThenPark = Annotated[bool, typer.Option("--park", help="Park the pool once the job has ended and its files are safe.")]


def _submit(operator: ClusterHandle, pool: Pool, request: Request, *, yes: bool) -> JobStatus:
    from gpuyard.backends.ec2.client import Submission
    from gpuyard.jobs.status import job_status

    submission = Submission(operator, pool, request)
    wakes = submission.check()
    for warning in (*request.warnings, *submission.warnings()):
        say(f"warning: {warning}.")
    if wakes:
        operator.warn_of_deleted_resources()
        say(reports.price_text(operator.profile.model_copy(update={"compute": [pool], "sagemaker": None})))
        confirm(f"Start the pool {pool.name} for this job?", yes=yes)
    job = submission.submit(may_start_pool=wakes or yes)
    say(f"Submitted {job.id} to {count(job.nodes, 'node')} of the pool {pool.name}.")
    # It finds the nodes' places in the network, which the next scheduled pass would do up to a minute later.
    with contextlib.suppress(Exception):
        operator.one_pass(timeout=0)
    return job_status(operator.cloud.snapshot(job), None, operator.clock.now())


def _training_submission(
    operator: ClusterHandle, cluster: str, request: Request, pool: str | None
) -> TrainingSubmission:
    from gpuyard.backends.sagemaker.client import TrainingSubmission

    for option, given, why in (
        ("--pool", pool, "each job gets instances of its own"),
        ("--park", request.park, "the instances go when the job ends"),
        ("--stall-timeout", request.stall_timeout, "gpuyard cannot restart a job; sagemaker.max_runtime bounds a hang"),
    ):
        if given:
            raise InputError(f"{option} has no effect on SageMaker, where {why}. Leave it out.")
    profile = operator.profile
    if profile.sagemaker is None:
        raise InputError(
            f"{profile.name} was deployed without `sagemaker`. Add that section to its profile, and deploy."
        )
    # An edit of the section needs no deploy, since it is only ever part of a request.
    if (file := profile_file(cluster)) and (edited := read_profile(file).sagemaker):
        profile = profile.model_copy(
            update={"sagemaker": edited.model_copy(update={"policies": profile.sagemaker.policies})}
        )
    return TrainingSubmission(operator, profile, request)


def _submit_training(submission: TrainingSubmission, *, yes: bool) -> JobStatus:
    from gpuyard.jobs.status import training_job_status

    submission.check()
    for warning in (*submission.job.warnings, *submission.warnings()):
        say(f"warning: {warning}.")
    say(reports.price_text(submission.profile.model_copy(update={"compute": []})))
    confirm("Start this job?", yes=yes)
    job = submission.submit()
    say(f"Submitted {job.name} to SageMaker.")
    return training_job_status(job)


def _commands_for(operator: ClusterHandle, job: JobStatus) -> str:
    where = f"{operator.profile.name} {job.name} --region {operator.cloud.region}"
    return f"  gpuyard logs {where} -f\n  gpuyard cancel {where}"


@contextlib.contextmanager
def _only_detaching(operator: ClusterHandle, job: JobStatus) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        say(f"\nDetached. The job {job.name} goes on:\n{_commands_for(operator, job)}")
        if isinstance(error, KeyboardInterrupt):
            raise typer.Exit(_INTERRUPTED) from None
        raise


def _follow(operator: ClusterHandle, job: JobStatus, on_lines: Callable[[Iterable[str]], None]) -> JobStatus:
    from gpuyard.cli.following import follow
    from gpuyard.jobs.logs import log_reader
    from gpuyard.jobs.status import refresh

    cloud = operator.cloud
    reader = log_reader(cloud, job)
    with _only_detaching(operator, job):
        return follow(job, lambda known: refresh(cloud, known, operator.clock.now()), reader, on_lines)


def run(
    cluster: Cluster,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- SCRIPT [ARGUMENTS]", help="A Python script, or -m MODULE.")
    ] = None,
    folder: Annotated[Path, typer.Option("--dir", help="The folder to upload, less what git ignores.")] = Path(),
    name: Annotated[str | None, typer.Option(help="The same name resumes from the same checkpoints.")] = None,
    on: Annotated[
        Literal["ec2", "sagemaker"] | None, typer.Option(help="By default a pool, or SageMaker if there is none.")
    ] = None,
    pool: OnPool = None,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A variable for the script.")] = None,
    secret: Annotated[
        list[str] | None, typer.Option(metavar="NAME=ARN", help="A variable whose value is in Secrets Manager.")
    ] = None,
    image: Image = None,
    park: ThenPark = False,
    stall_timeout: Annotated[
        str | None, typer.Option(help="Restart after this long without output or a checkpoint, like 30m.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print the job's id, and return at once.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print the CreateTrainingJob request for SageMaker, as JSON.")
    ] = False,
    region: Region = None,
    yes: Yes = False,
) -> None:
    """Run a script with torchrun on every node of a pool or on SageMaker, and keep it alive. Ctrl-C only detaches."""
    from gpuyard.backends.ec2.client import choose_pool
    from gpuyard.cli.following import print_lines
    from gpuyard.jobs.request import read_request

    request = read_request(
        command or [],
        folder,
        Clock.from_environment().now(),
        name=name,
        env=env or [],
        secrets=secret or [],
        image=image,
        park=park,
        stall_timeout=stall_timeout,
    )
    operator = find_operator(cluster, region)
    if on == "sagemaker" or (on is None and not operator.profile.compute):
        submission = _training_submission(operator, cluster, request, pool)
        if dry_run:
            print_json(submission.request)
            return
        job = _submit_training(submission, yes=yes)
    elif dry_run:
        raise InputError("--dry-run prints a request for SageMaker. Add --on sagemaker, or leave it out.")
    else:
        job = _submit(operator, choose_pool(operator, pool), request, yes=yes)
    if detach:
        say(_commands_for(operator, job))
        show(job.id)
        return
    job = _follow(operator, job, print_lines)
    say(job_reports.ending_text(job))
    raise typer.Exit(job.exit_status or 0)


def check(
    cluster: Cluster,
    pool: OnPool = None,
    image: Image = None,
    park: ThenPark = False,
    region: Region = None,
    as_json: AsJson = False,
    yes: Yes = False,
) -> None:
    """Time an all-reduce on every node of a pool, and compare it with the published figure for the type."""
    from gpuyard.backends.ec2.client import choose_pool
    from gpuyard.jobs import network_check
    from gpuyard.jobs.request import read_request

    operator = find_operator(cluster, region)
    chosen, lines = choose_pool(operator, pool), list[str]()
    if chosen.nodes * chosen.hardware.gpus < 2:
        raise InputError(f"The pool {chosen.name} has one GPU, and an all-reduce needs two.")
    with tempfile.TemporaryDirectory(prefix="gpuyard-") as folder:
        command = network_check.write_job(Path(folder), chosen.instance_type, installs_torch=image is None)
        # A broken network hangs more often than it fails.
        request = read_request(command, Path(folder), operator.clock.now(), image=image, park=park, stall_timeout="15m")
        job = _submit(operator, chosen, request, yes=yes)
    job = _follow(operator, job, lines.extend)
    if job.state != "succeeded":
        raise OperationError(job_reports.ending_text(job))
    report = network_check.judge(chosen.instance_type, lines, operator.cloud.job_nodes(job.id), job.warnings)
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        show(job_reports.network_check_text(report))
    if report.failed:
        raise typer.Exit(OperationError.exit_status)


COMMANDS: tuple[Callable[..., None], ...] = (run, check)
