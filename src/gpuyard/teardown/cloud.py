"""Every AWS call that teardown makes. Each method is one question or one change."""

from __future__ import annotations

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property
from typing import Any

from botocore.exceptions import ClientError

from gpuyard.aws import groups, metrics, reservations, stacks
from gpuyard.aws.clients import Aws, error_code, error_message
from gpuyard.aws.fsx_event_log import is_export_failure
from gpuyard.aws.groups import Group
from gpuyard.backends.sagemaker.records import TrainingJob, observe
from gpuyard.state.job_records import Job, JobSnapshot, Progress, Roster
from gpuyard.state.records import CONTROL_PARTITION, NODE_PARTITION, LustreState, NodeReport
from gpuyard.state.table import Records, StateTable, explaining_a_missing_table
from gpuyard.teardown.observe import Reports
from gpuyard.util.durations import HOUR, MINUTE
from gpuyard.util.errors import OperationError
from gpuyard.util.names import CLUSTER_TAG, Names, StackKind

_TOPOLOGY_BATCH = 100
_LOG_PAGES = 10
_FAILURES_SHOWN = 3


class MissingEventLogError(OperationError):
    """Someone has deleted the log group in which FSx names the files that it could not export."""


@dataclass(frozen=True)
class Association:
    id: str
    folder: str
    lifecycle: str
    imports: list[str]
    exports: list[str]
    s3_path: str = ""
    # In seconds.
    age: float = 0


@dataclass(frozen=True)
class Task:
    """One of a file system's data repository tasks."""

    id: str
    is_import: bool
    lifecycle: str
    # In seconds.
    age: float
    failed_files: int | None = None
    message: str = ""

    @property
    def is_running(self) -> bool:
        return self.lifecycle in ("PENDING", "EXECUTING", "CANCELING")


@dataclass(frozen=True)
class ExportTask:
    lifecycle: str
    # None until FSx says.
    failed_files: int | None
    message: str = ""


@contextlib.contextmanager
def _unless_already_over() -> Iterator[None]:
    """SageMaker has no code of its own for that. What still runs is asked again by the next pass."""
    try:
        yield
    except ClientError as error:
        if error_code(error) != "ValidationException":
            raise
        logging.getLogger(__name__).debug("SageMaker refused: %s", error)


def _fsx_pages(describe: Callable[..., Any], file_system_id: str) -> Iterator[Any]:
    """botocore has no paginator for FSx's links and tasks. A file system that is gone has neither."""
    request: dict[str, Any] = {"Filters": [{"Name": "file-system-id", "Values": [file_system_id]}]}
    try:
        yield (page := describe(**request))
        while token := page.get("NextToken"):
            yield (page := describe(**request, NextToken=token))
    except ClientError as error:
        if error_code(error) != "FileSystemNotFound":
            raise


def _age(resource: Any) -> float:
    return time.time() - float(resource["CreationTime"].timestamp()) if "CreationTime" in resource else 0


def read_reports(records: Records) -> Reports:
    read = {name: records.get_if_readable(NodeReport, name) for name in records.names(NodeReport)}
    damaged = frozenset(name for name, report in read.items() if report is None)
    return Reports({name: report for name, report in read.items() if report}, damaged)


class Cloud:
    def __init__(self, aws: Aws, cluster: str, *, unattended: bool = False) -> None:
        self.aws, self.cluster, self.unattended = aws, cluster, unattended
        self.names = Names(cluster)
        self.table = StateTable(aws, self.names.table)
        self.region = aws.region

    def control(self) -> Records:
        with explaining_a_missing_table(self.table.name):
            return self.table.read(CONTROL_PARTITION)

    def reports(self) -> Reports:
        return read_reports(self.table.read(NODE_PARTITION))

    def snapshot(self, job: Job) -> JobSnapshot:
        if job.result:
            return JobSnapshot(job, Progress(job.id))
        return JobSnapshot(job, self.table.get(Progress, job.id) or Progress(job.id))

    def live_jobs(self, control: Records) -> list[JobSnapshot]:
        jobs = filter(None, (control.get_if_readable(Job, pool) for pool in control.names(Job)))
        return [snapshot for snapshot in map(self.snapshot, jobs) if snapshot.is_live]

    def observed(self, job: TrainingJob, now: float) -> TrainingJob:
        if job.is_settled:
            return job
        try:
            return observe(job, self.aws.client("sagemaker").describe_training_job(TrainingJobName=job.name), now)
        except ClientError as error:
            if error_code(error) != "ResourceNotFound" and "not found" not in error_message(error):
                raise
            return observe(job, None, now)

    def training_jobs(
        self, control: Records, now: float, among: Callable[[TrainingJob], bool] = lambda _: True
    ) -> list[TrainingJob]:
        """`among` chooses by the records, since each job that is not settled costs a call to SageMaker."""
        jobs = filter(None, (control.get_if_readable(TrainingJob, name) for name in control.names(TrainingJob)))
        return [self.observed(job, now) for job in jobs if among(job)]

    def live_job_names(self, control: Records, now: float, only: str | None = None) -> dict[str, str]:
        """Where each is, or `only` that one."""
        live = (each.job for each in self.live_jobs(control))
        on_ec2 = {job.spec.name: f"the pool {job.pool}" for job in live if only in (None, job.spec.name)}
        unended = self.training_jobs(control, now, lambda job: job.result is None and only in (None, job.job_name))
        return on_ec2 | {job.job_name: "SageMaker" for job in unended if job.result is None}

    def stop_training_job(self, name: str) -> None:
        with _unless_already_over():
            self.aws.client("sagemaker").stop_training_job(TrainingJobName=name)

    def end_warm_pool(self, name: str) -> None:
        with _unless_already_over():
            resources = {"KeepAlivePeriodInSeconds": 0}
            self.aws.client("sagemaker").update_training_job(TrainingJobName=name, ResourceConfig=resources)

    def job_nodes(self, job_id: str) -> list[str]:
        """By rank, in the attempt that runs or that ended the job."""
        progress = self.table.get_if_readable(Progress, job_id)
        name = progress.roster if progress else ""
        roster = self.table.get_if_readable(Roster, name)
        return roster.nodes if roster else []

    def topology(self, nodes: Sequence[str]) -> dict[str, list[str]] | None:
        """None where EC2 does not tell, which costs a job some speed and is no reason to hold it up."""
        paths: dict[str, list[str]] = {}
        try:
            for start in range(0, len(nodes), _TOPOLOGY_BATCH):
                batch = nodes[start : start + _TOPOLOGY_BATCH]
                for page in self.aws.ec2.get_paginator("describe_instance_topology").paginate(InstanceIds=batch):
                    paths |= {each["InstanceId"]: each["NetworkNodes"] for each in page["Instances"]}
        except ClientError as error:
            logging.getLogger(__name__).debug("no topology: %s", error)
            return None
        return paths

    def replace_node(self, node: str) -> None:
        self.aws.autoscaling.terminate_instance_in_auto_scaling_group(
            InstanceId=node, ShouldDecrementDesiredCapacity=False
        )

    def groups(self) -> list[Group]:
        return groups.find_groups(self.aws, self.cluster)

    def group_exists(self, name: str) -> bool:
        return groups.group_exists(self.aws, name)

    def loads(
        self, instance_type: str, nodes: Sequence[str], start: float, end: float
    ) -> dict[str, dict[float, metrics.Load]]:
        return metrics.read_loads(self.aws, instance_type, nodes, start, end)

    def launch_failure(self, group: Group) -> str | None:
        return groups.launch_failure(self.aws, group)

    def block(self, reservation_id: str) -> reservations.Reservation:
        return reservations.find_block(self.aws, reservation_id)

    def resize(self, group: Group, nodes: int) -> None:
        groups.resize(self.aws, group, nodes)

    def unprotect(self, group: Group) -> None:
        groups.unprotect(self.aws, group)

    def stack(self, kind: StackKind) -> stacks.Stack | None:
        return stacks.find_stack(self.aws, self.cluster, kind)

    def stack_failure(self, stack: stacks.Stack) -> str:
        return stacks.failure_reason(self.aws, stack)

    def delete_stack(self, stack: stacks.Stack) -> None:
        if not self.unattended:
            stacks.request_deletion(self.aws, stack)
        elif stack.has_service_role:
            self.aws.cloudformation.delete_stack(StackName=stack.id)
        else:
            raise OperationError(f"{stack.name} has no service role to delete it with; release it by hand")

    def writers(self, lustre: LustreState) -> list[str]:
        """The cluster's instances, and whatever else is in the security group that may mount Lustre."""
        ec2 = self.aws.ec2
        instances = ec2.get_paginator("describe_instances").paginate(
            Filters=[
                {"Name": f"tag:{CLUSTER_TAG}", "Values": [self.cluster]},
                {"Name": "instance-state-name", "Values": ["pending", "running", "stopping", "shutting-down"]},
            ]
        )
        interfaces = ec2.get_paginator("describe_network_interfaces").paginate(
            Filters=[{"Name": "group-id", "Values": [lustre.client_group_id]}]
        )
        return [
            *instances.search("Reservations[].Instances[].InstanceId"),
            *interfaces.search("NetworkInterfaces[?Status != 'available'].NetworkInterfaceId"),
        ]

    def links(self, file_system_id: str) -> list[Association]:
        pages = _fsx_pages(self.aws.fsx.describe_data_repository_associations, file_system_id)
        return [
            Association(
                link["AssociationId"],
                link["FileSystemPath"].strip("/"),
                link["Lifecycle"],
                list(link.get("S3", {}).get("AutoImportPolicy", {}).get("Events", [])),
                list(link.get("S3", {}).get("AutoExportPolicy", {}).get("Events", [])),
                link.get("DataRepositoryPath", ""),
                _age(link),
            )
            for page in pages
            for link in page["Associations"]
        ]

    def file_system_exists(self, file_system_id: str) -> bool:
        try:
            self.aws.fsx.describe_file_systems(FileSystemIds=[file_system_id])
        except ClientError as error:
            if error_code(error) != "FileSystemNotFound":
                raise
            return False
        return True

    def tasks(self, file_system_id: str) -> list[Task]:
        pages = _fsx_pages(self.aws.fsx.describe_data_repository_tasks, file_system_id)
        return [
            Task(
                task["TaskId"],
                task["Type"] == "IMPORT_METADATA_FROM_REPOSITORY",
                task["Lifecycle"],
                _age(task),
                task.get("Status", {}).get("FailedCount"),
                task.get("FailureDetails", {}).get("Message", ""),
            )
            for page in pages
            for task in page["DataRepositoryTasks"]
        ]

    def start_import(self, file_system_id: str, links: Sequence[Association]) -> str:
        return self.aws.fsx.create_data_repository_task(
            Type="IMPORT_METADATA_FROM_REPOSITORY",
            FileSystemId=file_system_id,
            Paths=[link.s3_path for link in links],
            Report={"Enabled": False},
        )["DataRepositoryTask"]["TaskId"]

    def set_exports(self, link: Association, events: list[str]) -> None:
        policies: Any = {"AutoImportPolicy": {"Events": link.imports}, "AutoExportPolicy": {"Events": events}}
        self.aws.fsx.update_data_repository_association(AssociationId=link.id, S3=policies)

    def export_queue_age(self, file_system_id: str, since: float, now: float) -> float | None:
        """The latest reading that was taken wholly after `since`, in seconds. None if there is none."""
        if now - since < MINUTE:
            # No whole period fits, and CloudWatch refuses a window that is empty once it is rounded.
            return None
        dimensions = {"FileSystemId": file_system_id, "Publisher": "AutoExport"}
        points = self.aws.cloudwatch.get_metric_statistics(
            Namespace="AWS/FSx",
            MetricName="AgeOfOldestQueuedMessage",
            Dimensions=[{"Name": name, "Value": value} for name, value in dimensions.items()],
            StartTime=datetime.fromtimestamp(max(since, now - 3 * HOUR), timezone.utc),
            EndTime=datetime.fromtimestamp(now, timezone.utc),
            Period=60,
            Statistics=["Maximum"],
        )["Datapoints"]
        # CloudWatch rounds the start down, which can bring in a minute in which the writer was still there.
        later = [point for point in points if point["Timestamp"].timestamp() >= since]
        return max(later, key=lambda point: point["Timestamp"])["Maximum"] if later else None

    def export_failures(self, lustre: LustreState, cursor: str | None = None) -> tuple[list[str], str | None]:
        """The first failures, and where to go on if the log is too long for one pass.

        Read unfiltered, since a pattern that is slightly wrong would find nothing and pass for proof.
        """
        request: dict[str, Any] = {
            "logGroupName": self.names.lustre_logs,
            "startTime": int(lustre.failures_cleared_at * 1000),
        }
        for _ in range(_LOG_PAGES):
            if cursor:
                request["nextToken"] = cursor
            try:
                page = self.aws.logs.filter_log_events(**request)
            except ClientError as error:
                if error_code(error) != "ResourceNotFoundException":
                    raise
                raise MissingEventLogError(
                    f"the log group {self.names.lustre_logs} has been deleted, so export failures may have gone "
                    "unseen. `--export-again` creates it anew, and relies on the export task alone"
                ) from None
            failures = []
            for event in page["events"]:
                about = re.search(r"fs-[0-9a-f]+", event.get("logStreamName", ""))
                ours = about is None or about[0] == lustre.file_system_id
                if ours and is_export_failure(event["message"]):
                    failures.append(event["message"][:300])
            cursor = page.get("nextToken")
            if failures or cursor is None:
                return failures[:_FAILURES_SHOWN], None
        return [], cursor

    def start_export(self, file_system_id: str, folders: list[str], token: str) -> str:
        """The same token gives the same task, so this is safe to repeat."""
        return self.aws.fsx.create_data_repository_task(
            Type="EXPORT_TO_REPOSITORY",
            FileSystemId=file_system_id,
            Paths=folders,
            Report={"Enabled": False},
            ClientRequestToken=token,
        )["DataRepositoryTask"]["TaskId"]

    def export_task(self, task_id: str) -> ExportTask:
        (task,) = self.aws.fsx.describe_data_repository_tasks(TaskIds=[task_id])["DataRepositoryTasks"]
        failed_files = task.get("Status", {}).get("FailedCount")
        return ExportTask(task["Lifecycle"], failed_files, task.get("FailureDetails", {}).get("Message", ""))

    @cached_property
    def topic_arn(self) -> str:
        identity = self.aws.sts.get_caller_identity()
        return f"arn:{identity['Arn'].split(':')[1]}:sns:{self.region}:{identity['Account']}:{self.names.topic}"

    def publish(self, subject: str, text: str) -> None:
        # SNS takes fewer than 100 characters of subject, and no control characters.
        line = "".join(c for c in f"gpuyard {self.cluster}: {subject}" if " " <= c <= "~")
        self.aws.sns.publish(
            TopicArn=self.topic_arn, Subject=line if len(line) < 100 else f"{line[:96]}...", Message=text
        )
