"""The role that a cluster's SageMaker training jobs run under."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import jsii
from aws_cdk import ArnFormat, Stack, Tags
from aws_cdk import aws_iam as iam

from constructs import Construct
from gpuyard.backends.sagemaker.records import LOG_GROUP
from gpuyard.profile.aws_values import NAME
from gpuyard.util.names import CLUSTER_TAG, Names
from gpuyard_constructs._arguments import checked
from gpuyard_constructs._permissions import ONLY_ON_STAR, allow, allow_images_and_secrets
from gpuyard_constructs.checkpoints import CheckpointStore
from gpuyard_constructs.lustre import Dataset

# As SageMaker's guide lists them for a job in a VPC.
_NETWORK_ACTIONS = (
    *("CreateNetworkInterface", "CreateNetworkInterfacePermission"),
    *("DeleteNetworkInterface", "DeleteNetworkInterfacePermission"),
    *("DescribeNetworkInterfaces", "DescribeVpcs", "DescribeDhcpOptions", "DescribeSubnets", "DescribeSecurityGroups"),
)


@jsii.implements(iam.IGrantable)
class TrainingRole(Construct):
    """It reaches the same data as a pool's nodes. `in_vpc` lets jobs join a VPC, and `lustre` mount a file system."""

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        cluster_name: str,
        checkpoints: CheckpointStore,
        datasets: Mapping[str, Dataset] | None = None,
        in_vpc: bool = False,
        lustre: bool = False,
        policies: Sequence[iam.IManagedPolicy] = (),
    ) -> None:
        super().__init__(scope, id)
        checked(self, "cluster_name", cluster_name, NAME, allow_token=False)
        Tags.of(self).add(CLUSTER_TAG, cluster_name)
        role = self.role = iam.Role(
            self,
            "Role",
            assumed_by=iam.ServicePrincipal("sagemaker.amazonaws.com"),
            managed_policies=list(policies) or None,
        )
        checkpoints.grant_read_write(role)
        for dataset in (datasets or {}).values():
            dataset.grant_read(role)
        # SageMaker does not say with which prefix it lists when it checks a request.
        buckets = [checkpoints.bucket, *(dataset.bucket for dataset in (datasets or {}).values())]
        allow(role, ["s3:ListBucket"], [bucket.bucket_arn for bucket in buckets])
        allow_images_and_secrets(role, Stack.of(self), cluster_name)
        self._allow_reporting(Names(cluster_name))
        if in_vpc or lustre:
            reason = "SageMaker's guide gives these on *, and it makes and tags the interfaces itself."
            allow(role, [f"ec2:{action}" for action in _NETWORK_ACTIONS], ["*"], wildcard_reason=reason)
        if lustre:
            allow(role, ["fsx:DescribeFileSystems"], ["*"], wildcard_reason=ONLY_ON_STAR)

    @property
    def grant_principal(self) -> iam.IPrincipal:
        return self.role

    def _allow_reporting(self, names: Names) -> None:
        def log_arn(name: str) -> str:
            return Stack.of(self).format_arn(
                service="logs", resource="log-group", resource_name=name, arn_format=ArnFormat.COLON_RESOURCE_NAME
            )

        reason = "All training jobs of an account share one log group; this role writes only its own cluster's streams."
        allow(
            self.role,
            ["logs:CreateLogGroup", "logs:DescribeLogStreams"],
            [log_arn(f"{LOG_GROUP}:*")],
            wildcard_reason=reason,
        )
        streams = log_arn(f"{LOG_GROUP}:log-stream:{names.training_job_prefix}*")
        allow(self.role, ["logs:CreateLogStream", "logs:PutLogEvents"], [streams], wildcard_reason=reason)
        own = {"StringLike": {"cloudwatch:namespace": ["*sagemaker*", "*SageMaker*"]}}
        allow(self.role, ["cloudwatch:PutMetricData"], ["*"], conditions=own, wildcard_reason=ONLY_ON_STAR)
