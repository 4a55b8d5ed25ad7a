"""The security groups of the nodes, with the rules that EFA needs."""

from __future__ import annotations

import jsii
from aws_cdk import aws_ec2 as ec2

from constructs import Construct


@jsii.implements(ec2.IConnectable)
class NodeSecurityGroups(Construct):
    """The two security groups that every node has. Pools that share them can reach each other.

    EFA traffic matches only rules that name the security group itself, outbound as well as inbound, and never
    0.0.0.0/0. One security group cannot have both kinds of outbound rule: CDK drops the EFA rule from a group that
    allows all outbound traffic, and a manually added rule makes CloudFormation remove the allow-all rule. So `fabric`
    has the rules for EFA, and `outbound` allows all other outbound traffic.

    Args:
        scope: The parent construct.
        id: The construct's id within `scope`.
        vpc: The VPC in which the security groups are created. Required.
        fabric: An existing security group that already allows all traffic from and to itself. No rules are added to it
            here. Default: a new security group.
        outbound: An existing security group that already allows the nodes' outbound traffic. No rules are added to it
            here. Default: a new security group that allows all outbound traffic.

    Attributes:
        fabric: The security group for EFA and all other traffic between nodes.
        outbound: The security group for outbound traffic.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        vpc: ec2.IVpc,
        fabric: ec2.ISecurityGroup | None = None,
        outbound: ec2.ISecurityGroup | None = None,
    ) -> None:
        super().__init__(scope, id)
        if fabric is None:
            description = "gpuyard: EFA and all other traffic between nodes"
            fabric = ec2.SecurityGroup(self, "Fabric", vpc=vpc, description=description, allow_all_outbound=False)
            fabric.connections.allow_internally(ec2.Port.all_traffic(), "EFA")
        self.fabric = fabric
        self.outbound = outbound or ec2.SecurityGroup(
            self, "Outbound", vpc=vpc, description="gpuyard: outbound traffic from nodes"
        )

    @property
    def connections(self) -> ec2.Connections:
        """The connections of the `fabric` security group, for rules that allow traffic from or to the nodes."""
        return self.fabric.connections
