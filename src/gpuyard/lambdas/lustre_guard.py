"""The Lustre deletion guard: a custom resource that makes the stack's deletion fail without proof of export.

It depends on the file system and its data repository associations, so CloudFormation must delete the guard first, and
keeps them if that fails.
"""

from __future__ import annotations

import time
from dataclasses import replace

from gpuyard.aws.clients import Aws
from gpuyard.aws.fsx import FileSystems
from gpuyard.lambdas.custom_resource import Event, answer, is_rolling_back
from gpuyard.state.cluster_table import ClusterTable
from gpuyard.state.lease import lease
from gpuyard.state.records import CLUSTER, LustreState, Release
from gpuyard.teardown import proof
from gpuyard.util.clock import Clock
from gpuyard.util.errors import OperationError
from gpuyard.util.names import ClusterId

# The id must never change, or CloudFormation would follow an update with a deletion.
_PHYSICAL_ID = "lustre-guard"


def handler(event: Event, context: object) -> None:
    def work() -> None:
        aws, properties = Aws(), event["ResourceProperties"]
        cluster = ClusterId(properties["Cluster"], aws.region)
        table = ClusterTable(aws, cluster.names.table)
        if event["RequestType"] != "Delete":
            _record(table, properties, event["RequestType"] == "Create", Clock.from_environment().now())
        elif not is_rolling_back(aws, event):
            require_proof(cluster, table, FileSystems(aws, cluster.name), properties["FileSystemId"])

    answer(event, _PHYSICAL_ID, work)


def _record(table: ClusterTable, properties: Event, created: bool, now: float) -> None:
    """Saves the file system's record when the stack is created or updated."""
    identifier = properties["FileSystemId"]
    hourly_usd = float(properties["HourlyUsd"]) if "HourlyUsd" in properties else None
    with lease(table):
        known = table.get_if_readable(LustreState, CLUSTER)
        if known is None or known.file_system_id != identifier:
            # After an update this may be an old file system that a rollback has put back, so assume that it has data.
            known = LustreState(CLUSTER, identifier, properties["ClientGroupId"], now)
            known = replace(known, failures_cleared_at=time.time()) if created else replace(known, writer_seen_at=now)
        table.put(replace(known, hourly_usd=hourly_usd, export_events=list(properties["ExportEvents"])))


def require_proof(cluster: ClusterId, table: ClusterTable, file_systems: FileSystems, file_system_id: str) -> None:
    """Raises an error unless the file system is exported, was never written to, or the user has waived the proof."""
    records = table.control()
    release, lustre = records.get_if_readable(Release, CLUSTER), records.get_if_readable(LustreState, CLUSTER)
    if release and release.phase == "deleting" and release.waived:
        return
    if lustre and lustre.file_system_id == file_system_id:
        is_proved = proof.is_cleared(release, file_system_id) or proof.never_written(lustre, table.node_reports())
        if is_proved and not file_systems.writers(lustre.client_group_id):
            return
    raise OperationError(
        f"{file_system_id} is kept, because there is no proof that all its files have reached S3. Run "
        f"{cluster.command('release')}, which gets the proof and deletes this stack."
    )
