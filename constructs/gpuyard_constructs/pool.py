"""A pool of identical GPU nodes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, get_args

import jsii
from aws_cdk import Stack, Tags, Token
from aws_cdk import aws_autoscaling as autoscaling
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3_assets as assets

from constructs import Construct, IConstruct
from gpuyard.hardware.catalog import InstanceType, catalog
from gpuyard.hardware.images import (
    DEFAULT_IMAGE,
    DEFAULT_ROOT_VOLUME_GIB,
    PRESET_SNAPSHOT_GIB,
    PRESETS,
    Image,
    find_image,
)
from gpuyard.hardware.purchase import MAX_NODES, PREPAID, Purchase, purchase_problems
from gpuyard.hardware.unit_prices import node_prices_usd
from gpuyard.hardware.validation import ValidationProblem
from gpuyard.node.config import NodeConfig, S3Object
from gpuyard.node.user_data import render_user_data
from gpuyard.profile import aws_values
from gpuyard.profile.model import DEFAULT_POOL
from gpuyard.profile.setup_script import read_setup_script
from gpuyard.profile.values import choice, dollars, whole_number
from gpuyard.state.records import CONTROL_PARTITION, JOB_PARTITION, NODE_PARTITION
from gpuyard.util.names import CLUSTER_TAG, METRIC_NAMESPACE, POOL_TAG, Names
from gpuyard_constructs._arguments import checked, refuse
from gpuyard_constructs._bundles import bundle, scratch_folder
from gpuyard_constructs._launch_template import launch_template, tag_launched_resources
from gpuyard_constructs._permissions import acknowledge, allow, allow_images_and_secrets, allow_logging
from gpuyard_constructs._pool_registration import register_pool
from gpuyard_constructs.checkpoints import CheckpointStore
from gpuyard_constructs.cluster_state import IClusterState, allow_records
from gpuyard_constructs.lustre import Dataset, LustreStorage
from gpuyard_constructs.network import connectivity_of
from gpuyard_constructs.security_groups import NodeSecurityGroups

_Group = autoscaling.CfnAutoScalingGroup
# Less than AmazonSSMManagedInstanceCore, which can also read every parameter in the account.
_SESSION_MANAGER_ACTIONS = (
    "ssm:UpdateInstanceInformation",
    "ssmmessages:CreateControlChannel",
    "ssmmessages:CreateDataChannel",
    "ssmmessages:OpenControlChannel",
    "ssmmessages:OpenDataChannel",
)
_BELOW_USERS_TAGS = 50
_CLAIMS: dict[IConstruct, set[tuple[str, str, str]]] = {}


@jsii.implements(ec2.IConnectable, iam.IGrantable)
class GpuPool(Construct):
    """A placement group, a launch template with EFA on every card, and an Auto Scaling group.

    The arguments mean what the keys of a profile's `compute` do. `lustre` is the file system to mount, or True
    for one that the cluster has in another stack; `node_groups` must then be its clients.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        cluster: IClusterState,
        vpc: ec2.IVpc,
        subnet: ec2.ISubnet,
        instance_type: str,
        nodes: float,
        name: str = DEFAULT_POOL,
        purchase: Literal["on-demand", "spot", "reservation", "capacity-block"] = "on-demand",
        on_demand_nodes: float = 0,
        reservation_id: str | None = None,
        placement_group: ec2.IPlacementGroup | None = None,
        ami: str | ec2.IMachineImage = DEFAULT_IMAGE,
        root_device: str | None = None,
        root_volume_gib: float = DEFAULT_ROOT_VOLUME_GIB,
        setup: str | os.PathLike[str] | None = None,
        efa: bool | None = None,
        start: bool = True,
        usd_per_node_hour: float | None = None,
        node_groups: NodeSecurityGroups | None = None,
        security_groups: Sequence[ec2.ISecurityGroup] = (),
        policies: Sequence[iam.IManagedPolicy] = (),
        checkpoints: CheckpointStore | None = None,
        datasets: Mapping[str, Dataset] | None = None,
        lustre: LustreStorage | bool = False,
    ) -> None:
        super().__init__(scope, id)
        self._cluster = cluster
        self.name = self._claim_name(name)
        hardware = self._hardware(instance_type, efa)
        efa = bool(hardware.efa_cards) and efa is not False
        checked(self, "nodes", nodes, whole_number(1, MAX_NODES))
        checked(self, "purchase", purchase, choice(*get_args(Purchase)), allow_token=False)
        refuse(self, purchase_problems(purchase, reservation_id, placement_group, on_demand_nodes))
        checked(
            self,
            "on_demand_nodes",
            on_demand_nodes,
            whole_number(0, MAX_NODES if Token.is_unresolved(nodes) else int(nodes)),
        )
        if reservation_id:
            checked(self, "reservation_id", reservation_id, aws_values.resource_id("cr", "a Capacity Reservation's id"))
        if usd_per_node_hour is not None:
            checked(self, "usd_per_node_hour", usd_per_node_hour, dollars(10_000))
        if isinstance(subnet, ec2.PublicSubnet):
            problem = "it is public, and a node with several network cards gets no public address"
            refuse(
                self, [ValidationProblem("subnet", problem, "Use a private subnet with a NAT gateway or endpoints.")]
            )
        self._check_root_volume(ami, root_device, root_volume_gib)

        self.node_groups = self._node_groups(vpc, node_groups, lustre)
        self.role = self._role(policies)
        if checkpoints:
            checkpoints.grant_read_write(self.role)
        for dataset in (datasets or {}).values():
            dataset.grant_read(self.role)

        # A reservation's capacity is where it was booked, which is not in a new placement group.
        own_placement = None if placement_group or purchase in PREPAID else self._placement_group()
        given_placement = placement_group.placement_group_name if placement_group else None
        image_id, usual_root_device = self._image(ami)
        groups = (self.node_groups.fabric, self.node_groups.outbound, *security_groups)
        template = launch_template(
            self,
            hardware=hardware,
            efa=efa,
            image_id=image_id,
            root_device=root_device or usual_root_device,
            root_volume_gib=root_volume_gib,
            security_group_ids=[group.security_group_id for group in groups],
            instance_profile_arn=iam.CfnInstanceProfile(self, "InstanceProfile", roles=[self.role.role_name]).attr_arn,
            placement_group_name=own_placement.ref if own_placement else given_placement,
            purchase=purchase,
            reservation_id=reservation_id,
            user_data=render_user_data(self._node_config(hardware, efa, setup, bool(lustre))),
        )
        group = self._group(template, subnet, instance_type, purchase, on_demand_nodes)
        # Also the order of deletion: the nodes go before their placement group, their file system and their routes.
        storage = [lustre] if isinstance(lustre, LustreStorage) else []
        placement = [own_placement] if own_placement else []
        group.node.add_dependency(self.role, self.node_groups, connectivity_of(subnet), *storage, *placement)
        self.auto_scaling_group_name = group.ref

        self._tag()
        tag_launched_resources(template, group.tags)
        node_usd, core_usd = node_prices_usd(instance_type, purchase, Stack.of(self).region, usd_per_node_hour)
        register_pool(
            self,
            cluster,
            {
                "Pool": name,
                "Group": group.ref,
                "InstanceType": instance_type,
                "Nodes": nodes,
                "Purchase": purchase,
                "ReservationId": reservation_id,
                "OnDemandNodes": on_demand_nodes,
                "NodeUsd": node_usd,
                "CoreNodeUsd": core_usd,
                "Start": start,
            },
        )

    @property
    def connections(self) -> ec2.Connections:
        return self.node_groups.connections

    @property
    def grant_principal(self) -> iam.IPrincipal:
        return self.role

    def _claim_name(self, name: str) -> str:
        checked(self, "name", name, aws_values.NAME, allow_token=False)
        # In the whole app, since a cluster's pools in several stacks share one state table.
        claim = (self._cluster.cluster_name, name, Stack.of(self).environment)
        if claim in (claims := _CLAIMS.setdefault(self.node.root, set())):
            refuse(
                self, [ValidationProblem("name", f"the cluster has another pool called {name}", "Give each its own.")]
            )
        claims.add(claim)
        return name

    def _hardware(self, instance_type: str, efa: bool | None) -> InstanceType:
        checked(self, "instance_type", instance_type, aws_values.INSTANCE_TYPE, allow_token=False)
        hardware = catalog().types[instance_type]
        if efa and not hardware.efa_cards:
            refuse(self, [ValidationProblem("efa", f"{instance_type} has no EFA", "Use a larger size, or remove it.")])
        return hardware

    def _check_root_volume(self, ami: str | ec2.IMachineImage, device: str | None, size_gib: float) -> None:
        smallest = PRESET_SNAPSHOT_GIB if isinstance(ami, str) and ami in PRESETS else 8
        checked(self, "root_volume_gib", size_gib, whole_number(smallest, 16384))
        if device is None and not isinstance(ami, str):
            problem = "an image object does not say which device is its root"
            refuse(
                self,
                [ValidationProblem("root_device", problem, "Give it: /dev/sda1 on Ubuntu, /dev/xvda on Amazon Linux.")],
            )

    def _node_groups(
        self, vpc: ec2.IVpc, given: NodeSecurityGroups | None, lustre: LustreStorage | bool
    ) -> NodeSecurityGroups:
        clients = lustre.clients if isinstance(lustre, LustreStorage) else None
        if (lustre is True and given is None) or (clients and given and given is not clients):
            problem = "the nodes could not reach Lustre without the groups that are its clients"
            refuse(self, [ValidationProblem("node_groups", problem, "Pass the same groups to both.")])
        return given or clients or NodeSecurityGroups(self, "NodeGroups", vpc=vpc)

    def _role(self, policies: Sequence[iam.IManagedPolicy]) -> iam.Role:
        role = iam.Role(
            self,
            "Role",
            assumed_by=iam.ServicePrincipal("ec2.amazonaws.com"),
            managed_policies=list(policies) or None,
        )
        reason = "These have no ARN, or that of a node or a shell, which is not known beforehand."
        allow(role, _SESSION_MANAGER_ACTIONS, ["*"], wildcard_reason=reason)
        allow_records(role, self._cluster, ["PutItem"], NODE_PARTITION)
        allow_records(role, self._cluster, ["GetItem"], CONTROL_PARTITION)
        own_namespace = {"StringEquals": {"cloudwatch:namespace": METRIC_NAMESPACE}}
        allow(
            role,
            ["cloudwatch:PutMetricData"],
            ["*"],
            conditions=own_namespace,
            wildcard_reason=reason,
        )
        allow_logging(role, self._cluster.node_logs)
        allow_records(role, self._cluster, ["GetItem", "PutItem", "Query"], JOB_PARTITION)
        allow_logging(role, self._cluster.job_logs)
        allow_images_and_secrets(role, Stack.of(self), self._cluster.cluster_name)
        return role

    def _placement_group(self) -> ec2.CfnPlacementGroup:
        group = ec2.CfnPlacementGroup(self, "PlacementGroup", strategy="cluster")
        # It costs nothing, and any change to its tags would replace it under the running nodes.
        group.add_property_deletion_override("Tags")
        return group

    def _image(self, ami: str | ec2.IMachineImage) -> tuple[str, str]:
        image = Image(None, None)
        if isinstance(ami, str):
            image = find_image(checked(self, "ami", ami, aws_values.IMAGE)) or Image(ami, None)
            if image.ami_id:
                return image.ami_id, image.usual_root_device
            # Resolved at each deploy, not at each launch, so that a replacement node has its peers' drivers.
            ami = ec2.MachineImage.from_ssm_parameter(str(image.parameter), os=ec2.OperatingSystemType.LINUX)
        return ami.get_image(self).image_id, image.usual_root_device

    def _node_config(
        self, hardware: InstanceType, efa: bool, setup: str | os.PathLike[str] | None, mounts_lustre: bool
    ) -> NodeConfig:
        stack = Stack.of(self)
        parameter = Names(self._cluster.cluster_name).lustre_parameter
        if mounts_lustre:
            allow(
                self.role,
                ["ssm:GetParameter"],
                [stack.format_arn(service="ssm", resource=f"parameter{parameter}")],
            )
        script = None
        if setup is not None:
            script = scratch_folder() / "setup"
            script.write_bytes(read_setup_script(Path(setup)))
        return NodeConfig(
            cluster=self._cluster.cluster_name,
            pool=self.name,
            region=stack.region,
            table=self._cluster.table.table_name,
            log_group=self._cluster.node_logs.log_group_name,
            code=self._readable_asset("Code", bundle("gpuyard.node.service", runnable=True)),
            gpus=hardware.gpus,
            efa_devices=len(hardware.efa_cards) if efa else 0,
            lustre_parameter=parameter if mounts_lustre else None,
            setup=self._readable_asset("Setup", str(script)) if script else None,
            lustre_over_efa=efa and hardware.lustre_over_efa,
            has_nvswitch=hardware.has_nvswitch,
        )

    def _readable_asset(self, construct_id: str, path: str) -> S3Object:
        asset = assets.Asset(self, construct_id, path=path)
        # Not `grant_read`, which opens every app's assets to whatever runs on the nodes.
        allow(self.role, ["s3:GetObject"], [asset.bucket.arn_for_objects(asset.s3_object_key)])
        return S3Object(asset.s3_bucket_name, asset.s3_object_key)

    def _group(
        self,
        template: ec2.CfnLaunchTemplate,
        subnet: ec2.ISubnet,
        instance_type: str,
        purchase: Purchase,
        on_demand_nodes: float,
    ) -> autoscaling.CfnAutoScalingGroup:
        """It has no size and no update policy, so no deploy wakes, shrinks or replaces nodes."""
        version = _Group.LaunchTemplateSpecificationProperty(
            launch_template_id=template.ref, version=template.attr_latest_version_number
        )
        spot = _Group.MixedInstancesPolicyProperty(
            launch_template=_Group.LaunchTemplateProperty(
                launch_template_specification=version,
                overrides=[_Group.LaunchTemplateOverridesProperty(instance_type=instance_type)],
            ),
            instances_distribution=_Group.InstancesDistributionProperty(
                on_demand_base_capacity=on_demand_nodes,
                on_demand_percentage_above_base_capacity=0,
                spot_allocation_strategy="price-capacity-optimized",
            ),
        )
        group = _Group(
            self,
            "Group",
            min_size="0",
            max_size=str(MAX_NODES),
            vpc_zone_identifier=[subnet.subnet_id],
            launch_template=None if purchase == "spot" else version,
            mixed_instances_policy=spot if purchase == "spot" else None,
        )
        acknowledge(group, "AS3", "A message for each of hundreds of launches would bury the alerts that matter.")
        if purchase == "spot":
            acknowledge(
                group, "EC26", "The volume is encrypted, in a mixed-instances policy that the rule does not read."
            )
        return group

    def _tag(self) -> None:
        tags = Tags.of(self)
        tags.add(CLUSTER_TAG, self._cluster.cluster_name)
        tags.add(POOL_TAG, self.name)
        tags.add("Name", f"{self._cluster.cluster_name}-{self.name}", priority=_BELOW_USERS_TAGS)
