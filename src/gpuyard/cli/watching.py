"""The commands that look at jobs and nodes, and `cancel`."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
import time
from collections.abc import Callable
from typing import Annotated

import typer

from gpuyard.cli.arguments import AsJson, Cluster, Region, Yes, find_operator
from gpuyard.cli.output import confirm, print_json, say, show
from gpuyard.cli.reports import jobs as job_reports
from gpuyard.node.config import JOB_USER
from gpuyard.util.durations import TEN_YEARS, duration_text, parse_duration
from gpuyard.util.errors import InputError, OperationError

_POLL_SECONDS = 1

WhichJob = Annotated[
    str | None, typer.Argument(metavar="[JOB]", help="A job's name or id. By default the one that runs, or the last.")
]


def jobs(cluster: Cluster, region: Region = None, as_json: AsJson = False) -> None:
    """List the cluster's jobs, and why the last one failed if it did."""
    from gpuyard.jobs.status import all_jobs

    operator = find_operator(cluster, region)
    found = all_jobs(operator.cloud, operator.clock.now())
    if as_json:
        print_json({"jobs": [dataclasses.asdict(job) for job in found]})
    else:
        show(job_reports.jobs_text(found, operator.clock.now()))


def logs(
    cluster: Cluster,
    job: WhichJob = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    node: Annotated[int | None, typer.Option(min=0, help="Only the node of this rank, from 0.")] = None,
    since: Annotated[str | None, typer.Option(help="Only the last while, like 10m.")] = None,
    region: Region = None,
) -> None:
    """Print a job's output, also after its nodes are gone."""
    from gpuyard.cli import following
    from gpuyard.jobs.logs import log_reader
    from gpuyard.jobs.status import all_jobs, find_job, refresh

    if (seconds := parse_duration(since or "0s")) is None or seconds > TEN_YEARS:
        raise InputError(f"--since: {since!r} is not a length of time up to ten years. Write it like 10m.")
    operator = find_operator(cluster, region)
    cloud, clock = operator.cloud, operator.clock
    found = find_job(all_jobs(cloud, clock.now()), job)
    if node is not None and node >= found.nodes:
        raise InputError(f"--node: the job {found.name} has the nodes 0 to {found.nodes - 1}.")
    reader = log_reader(cloud, found, node, max(time.time() - seconds, 0) if since else 0)
    if follow:
        found = following.follow(found, lambda known: refresh(cloud, known, clock.now()), reader)
    else:
        following.print_lines(reader.new_lines())
    say(job_reports.job_line(found) if found.is_live else job_reports.ending_text(found))


def cancel(
    cluster: Cluster,
    job: WhichJob = None,
    now: Annotated[bool, typer.Option("--now", help="Kill the ranks, with no time to write a checkpoint.")] = False,
    region: Region = None,
    yes: Yes = False,
) -> None:
    """Signal a job to write a checkpoint and end. The pool stays up until it is idle."""
    from gpuyard.backends.ec2 import client as submit
    from gpuyard.backends.sagemaker import client as training
    from gpuyard.jobs.status import all_jobs, find_job, refresh

    operator = find_operator(cluster, region)
    found = find_job(all_jobs(operator.cloud, operator.clock.now()), job)
    if not found.is_live:
        say(f"The job {found.name} has already ended ({found.state}).")
        return
    # Whoever names a job means that one. Without a name it may be a colleague's.
    confirm(f"Cancel the job {found.name}?", yes=yes or job is not None)
    with operator.commands() as commands:
        if found.on == "sagemaker":
            training.cancel(commands, found.id)
        else:
            submit.cancel(commands, found.id, at_once=now)
    if found.on == "sagemaker":
        say(f"SageMaker gives its ranks two minutes to save their work{', also with --now' * now}.")
    elif (found := refresh(operator.cloud, found, operator.clock.now())).is_live and not now:
        say(f"Its ranks have {duration_text(operator.policy.checkpoint_grace)} to save their work.")
    while (found := refresh(operator.cloud, found, operator.clock.now())).is_live:
        time.sleep(_POLL_SECONDS)
    say(job_reports.ending_text(found))


def shell(
    cluster: Cluster,
    node: Annotated[str, typer.Option(help="A node's rank in the pool's job, or its instance id.")] = "0",
    pool: Annotated[str | None, typer.Option("--pool", help="Needed where several pools are up.")] = None,
    admin: Annotated[bool, typer.Option("--admin", help="As ssm-user, who may use sudo.")] = False,
    region: Region = None,
) -> None:
    """Open a shell on a node, as the job's user, through Session Manager."""
    from gpuyard.operations.shell import choose_node

    operator = find_operator(cluster, region)
    instance = choose_node(operator.cloud, operator.pools(pool), node)
    if missing := [tool for tool in ("aws", "session-manager-plugin") if shutil.which(tool) is None]:
        raise OperationError(
            f"A shell needs the AWS CLI and its Session Manager plugin, and `{missing[0]}` is not on the path. "
            f"Install it, or connect to {instance} from the EC2 console."
        )
    command = ["aws", "ssm", "start-session", "--region", operator.cloud.region, "--target", instance]
    if not admin:
        parameters = json.dumps({"command": [f"sudo -iu {JOB_USER}"]})
        command += ["--document-name", "AWS-StartInteractiveCommand", "--parameters", parameters]
    say(f"Connecting to {instance}.")
    os.execvp(command[0], command)


COMMANDS: tuple[Callable[..., None], ...] = (jobs, logs, cancel, shell)
