"""The Auto Scaling group of a pool."""

from __future__ import annotations

from aws_cdk import aws_autoscaling as autoscaling
from aws_cdk import aws_ec2 as ec2

from constructs import Construct
from gpuyard.hardware.purchase import MAX_NODES, Purchase
from gpuyard_constructs._permissions import acknowledge

_Group = autoscaling.CfnAutoScalingGroup


def auto_scaling_group(
    scope: Construct,
    *,
    template: ec2.CfnLaunchTemplate,
    subnet: ec2.ISubnet,
    instance_type: str,
    purchase: Purchase,
    on_demand_nodes: float,
) -> autoscaling.CfnAutoScalingGroup:
    """Creates the pool's Auto Scaling group.

    The group has no desired capacity and no update policy, so a deploy never starts, removes or replaces nodes.
    """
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
        scope,
        "Group",
        min_size="0",
        max_size=str(MAX_NODES),
        vpc_zone_identifier=[subnet.subnet_id],
        launch_template=None if purchase == "spot" else version,
        mixed_instances_policy=spot if purchase == "spot" else None,
    )
    acknowledge(group, "AS3", "A message for each of hundreds of launches would bury the alerts that matter.")
    if purchase == "spot":
        acknowledge(group, "EC26", "The volume is encrypted, in a mixed-instances policy that the rule does not read.")
    return group
