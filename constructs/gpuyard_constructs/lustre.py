"""FSx for Lustre, linked to S3."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import jsii
from aws_cdk import ArnFormat, CfnDeletionPolicy, RemovalPolicy, Stack, Tags, Token
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_fsx as fsx
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3 as s3
from aws_cdk import aws_ssm as ssm

from constructs import Construct
from gpuyard.hardware import lustre as facts
from gpuyard.hardware.validation import ValidationProblem
from gpuyard.node.config import LustreMount
from gpuyard.profile.aws_values import DATASET_NAME
from gpuyard.profile.values import choice
from gpuyard.util import codec
from gpuyard.util.names import CLUSTER_TAG, EXPORTED_FOLDERS, Names
from gpuyard_constructs._arguments import checked, refuse
from gpuyard_constructs._permissions import allow_s3_folders
from gpuyard_constructs.checkpoints import CheckpointStore
from gpuyard_constructs.cluster_state import IClusterState
from gpuyard_constructs.security_groups import NodeSecurityGroups

# Left to itself FSx may pick 2.10, which takes no S3 links and which current clients cannot mount.
_LUSTRE_VERSION = "2.15"
_ALL_EVENTS = ("NEW", "CHANGED", "DELETED")
_TCP_PORTS = ((988, 988), (1018, 1023))


@dataclass(frozen=True)
class Dataset:
    """A read-only folder in S3. `auto_import` adds a notification to the bucket, which must be in the region."""

    bucket: s3.IBucket
    prefix: str = ""
    auto_import: bool = True

    def grant_read(self, grantee: iam.IGrantable) -> None:
        allow_s3_folders(grantee, self.bucket, [self.prefix.strip("/")], write=False)


def lustre_security_group(scope: Construct, construct_id: str, vpc: ec2.IVpc) -> ec2.SecurityGroup:
    # Another description would replace the group, and with it the file system.
    return ec2.SecurityGroup(scope, construct_id, vpc=vpc, description="gpuyard: Lustre", allow_all_outbound=False)


@jsii.implements(ec2.IConnectable)
class LustreStorage(Construct):
    """The cluster's file system. Pools find it by the cluster's name when they boot.

    By default it outlasts its stack, and goes on billing, since nothing here knows whether it is exported.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        cluster: IClusterState,
        vpc: ec2.IVpc,
        subnet: ec2.ISubnet,
        clients: NodeSecurityGroups,
        checkpoints: CheckpointStore,
        capacity_gib: float,
        type: Literal["persistent", "scratch"] = "persistent",
        throughput_per_tib: float | None = None,
        efa: bool = False,
        datasets: Mapping[str, Dataset] | None = None,
        security_group: ec2.ISecurityGroup | None = None,
        removal_policy: RemovalPolicy = RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE,
    ) -> None:
        super().__init__(scope, id)
        datasets = datasets or {}
        self._check(type, capacity_gib, throughput_per_tib, efa, datasets)
        Tags.of(self).add(CLUSTER_TAG, cluster.cluster_name)
        self.clients = clients
        self.security_group = security_group or lustre_security_group(self, "SecurityGroup", vpc)
        self._connections = ec2.Connections(security_groups=[self.security_group])
        log_group_arn = Stack.of(self).format_arn(
            service="logs",
            resource="log-group",
            resource_name=cluster.lustre_logs.log_group_name,
            arn_format=ArnFormat.COLON_RESOURCE_NAME,
        )
        file_system = fsx.CfnFileSystem(
            self,
            "FileSystem",
            file_system_type="LUSTRE",
            file_system_type_version=_LUSTRE_VERSION,
            storage_capacity=capacity_gib,
            subnet_ids=[subnet.subnet_id],
            security_group_ids=[self.security_group.security_group_id],
            lustre_configuration=fsx.CfnFileSystem.LustreConfigurationProperty(
                deployment_type=facts.DEPLOYMENT_TYPES[type],
                per_unit_storage_throughput=None if type == "scratch" else throughput_per_tib or facts.DEFAULT_TIER,
                efa_enabled=efa or None,
                metadata_configuration=fsx.CfnFileSystem.MetadataConfigurationProperty(mode="AUTOMATIC")
                if efa
                else None,
            ),
        )
        # The only place where a file that failed to export is named.
        file_system.add_property_override(
            "LustreConfiguration.LogConfiguration", {"Level": "WARN_ERROR", "Destination": log_group_arn}
        )
        file_system.apply_removal_policy(removal_policy)
        file_system.cfn_options.update_replace_policy = CfnDeletionPolicy.RETAIN
        # FSx tries port 988 as it creates the file system, and fails if a rule is still on its way.
        file_system.node.add_dependency(self._rules(clients.fabric, efa))
        self.file_system_id = file_system.ref
        self.mount_name = file_system.attr_lustre_mount_name

        links = self._links(checkpoints, datasets)
        mount = LustreMount(f"{file_system.attr_dns_name}@tcp:/{file_system.attr_lustre_mount_name}", efa)
        parameter = ssm.CfnParameter(
            self,
            "Mount",
            type="String",
            name=Names(cluster.cluster_name).lustre_parameter,
            description="gpuyard: how nodes mount this cluster's file system",
            value=codec.encode(mount),
        )
        parameter.node.add_dependency(*links)

    @property
    def connections(self) -> ec2.Connections:
        return self._connections

    def allow_mount_from(self, other: ec2.IConnectable) -> None:
        """Opens Lustre's ports, both ways, to a client that is not one of the cluster's nodes."""
        for first, last in _TCP_PORTS:
            self.connections.allow_from(other, ec2.Port.tcp_range(first, last))
            self.connections.allow_to(other, ec2.Port.tcp_range(first, last))

    def _check(
        self,
        kind: facts.LustreType,
        capacity: float,
        tier: float | None,
        efa: bool,
        datasets: Mapping[str, Dataset],
    ) -> None:
        checked(self, "type", kind, choice(*facts.DEPLOYMENT_TYPES), allow_token=False)
        tier_is_token = Token.is_unresolved(tier)
        known_tier = None if tier is None else facts.DEFAULT_TIER if tier_is_token else int(tier)
        known_capacity = None if Token.is_unresolved(capacity) or (efa and tier_is_token) else int(capacity)
        refuse(self, facts.objections(kind, known_capacity, known_tier, efa))
        for name in datasets:
            checked(self, "datasets", name, DATASET_NAME, allow_token=False)
        if len(datasets) > facts.MAX_DATASETS:
            problem = f"there are {len(datasets)}, and FSx has links for {facts.MAX_DATASETS}"
            refuse(self, [ValidationProblem("datasets", problem, "Name a folder that holds several of them.")])

    def _rules(self, clients: ec2.ISecurityGroup, efa: bool) -> Construct:
        """Made here, not through `connections`, so that they are in this stack and can be waited for."""
        rules = Construct(self, "Rules")
        groups = {"Servers": self.security_group.security_group_id, "Clients": clients.security_group_id}
        protocol, ranges = ("-1", [(None, None)]) if efa else ("tcp", _TCP_PORTS)
        for source, target in (("Servers", "Servers"), ("Clients", "Servers"), ("Servers", "Clients")):
            for first, last in ranges:
                name = f"{source}To{target}{first or 'All'}"
                ec2.CfnSecurityGroupIngress(
                    rules,
                    f"{name}In",
                    group_id=groups[target],
                    source_security_group_id=groups[source],
                    ip_protocol=protocol,
                    from_port=first,
                    to_port=last,
                )
                ec2.CfnSecurityGroupEgress(
                    rules,
                    f"{name}Out",
                    group_id=groups[source],
                    destination_security_group_id=groups[target],
                    ip_protocol=protocol,
                    from_port=first,
                    to_port=last,
                )
        return rules

    def _links(self, checkpoints: CheckpointStore, datasets: Mapping[str, Dataset]) -> list[Construct]:
        exported = self.export_events = _ALL_EVENTS if checkpoints.export_deletions else _ALL_EVENTS[:2]
        links = [
            self._link(folder, checkpoints.bucket, f"{checkpoints.prefix}/{folder}", _ALL_EVENTS, exported)
            for folder in EXPORTED_FOLDERS
        ]
        for name, dataset in datasets.items():
            imported = _ALL_EVENTS if dataset.auto_import else ()
            links.append(self._link(f"datasets/{name}", dataset.bucket, dataset.prefix.strip("/"), imported, ()))
        # FSx works on one link at a time, and links that were asked for at once have been reported to fail.
        for earlier, later in itertools.pairwise(links):
            later.node.add_dependency(earlier)
        return links

    def _link(
        self, folder: str, bucket: s3.IBucket, prefix: str, imported: Sequence[str], exported: Sequence[str]
    ) -> Construct:
        link = fsx.CfnDataRepositoryAssociation
        policies = link.S3Property(
            auto_import_policy=link.AutoImportPolicyProperty(events=list(imported)) if imported else None,
            auto_export_policy=link.AutoExportPolicyProperty(events=list(exported)) if exported else None,
        )
        return link(
            self,
            f"Link-{folder.replace('/', '-')}",
            file_system_id=self.file_system_id,
            file_system_path=f"/{folder}",
            data_repository_path=f"s3://{bucket.bucket_name}/{prefix}/" if prefix else f"s3://{bucket.bucket_name}/",
            # Without this, what is in S3 already stays invisible.
            batch_import_meta_data_on_create=True,
            s3=policies if imported or exported else None,
        )
