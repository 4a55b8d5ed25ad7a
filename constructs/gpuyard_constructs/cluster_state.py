"""What a cluster keeps for as long as it exists, whether or not it has nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from aws_cdk import RemovalPolicy, Stack, Tags
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_iam as iam
from aws_cdk import aws_logs as logs
from aws_cdk import aws_sns as sns

from constructs import Construct
from gpuyard.profile.aws_values import NAME
from gpuyard.util.names import CLUSTER_TAG, EXPIRY_ATTRIBUTE, PARTITION_KEY, SORT_KEY, Names
from gpuyard_constructs._arguments import checked
from gpuyard_constructs._permissions import allow


class IClusterState(Protocol):
    cluster_name: str
    table: dynamodb.ITable
    node_logs: logs.ILogGroup
    job_logs: logs.ILogGroup
    function_logs: logs.ILogGroup
    lustre_logs: logs.ILogGroup
    alerts: sns.ITopic


class ClusterState(Construct):
    """The state table, the log groups and the alert topic, named after the cluster so as to be found by name."""

    def __init__(self, scope: Construct, id: str, *, cluster_name: str, alert_emails: Sequence[str] = ()) -> None:
        super().__init__(scope, id)
        self.cluster_name = checked(self, "cluster_name", cluster_name, NAME, allow_token=False)
        names = Names(cluster_name)
        Tags.of(self).add(CLUSTER_TAG, cluster_name)
        self.table: dynamodb.ITable = dynamodb.Table(
            self,
            "Table",
            table_name=names.table,
            partition_key=dynamodb.Attribute(name=PARTITION_KEY, type=dynamodb.AttributeType.STRING),
            sort_key=dynamodb.Attribute(name=SORT_KEY, type=dynamodb.AttributeType.STRING),
            billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
            time_to_live_attribute=EXPIRY_ATTRIBUTE,
            point_in_time_recovery_specification=dynamodb.PointInTimeRecoverySpecification(
                point_in_time_recovery_enabled=True
            ),
            removal_policy=RemovalPolicy.DESTROY,
        )
        self.node_logs = self._log_group("NodeLogs", names.node_logs)
        self.job_logs = self._log_group("JobLogs", names.job_logs)
        self.function_logs = self._log_group("FunctionLogs", names.function_logs)
        self.lustre_logs = self._log_group("LustreLogs", names.lustre_logs)
        self.alerts = self._topic(names.topic, alert_emails)

    def _topic(self, name: str, emails: Sequence[str]) -> sns.ITopic:
        # Not encrypted: CloudWatch and Budgets cannot use AWS's own key for SNS, and alerts hold no secrets.
        topic = sns.Topic(self, "Alerts", topic_name=name, enforce_ssl=True)
        topic.add_to_resource_policy(
            iam.PolicyStatement(
                principals=[iam.ServicePrincipal(f"{service}.amazonaws.com") for service in ("cloudwatch", "budgets")],
                actions=["sns:Publish"],
                resources=[topic.topic_arn],
                conditions={"StringEquals": {"aws:SourceAccount": Stack.of(self).account}},
            )
        )
        for email in emails:
            # By address and not by position, so that editing the list makes nobody confirm again.
            sns.CfnSubscription(
                self,
                f"Email-{Stack.of(self).resolve(email)}",
                topic_arn=topic.topic_arn,
                protocol="email",
                endpoint=email,
            )
        return topic

    def _log_group(self, construct_id: str, name: str) -> logs.ILogGroup:
        return logs.LogGroup(
            self,
            construct_id,
            log_group_name=name,
            retention=logs.RetentionDays.THREE_MONTHS,
            removal_policy=RemovalPolicy.DESTROY,
        )

    @staticmethod
    def from_cluster_name(scope: Construct, id: str, cluster_name: str) -> IClusterState:
        """Refers to a cluster's state in the same account and region, without importing from its stack."""
        return _ExistingClusterState(scope, id, cluster_name)


class _ExistingClusterState(Construct):
    def __init__(self, scope: Construct, construct_id: str, cluster_name: str) -> None:
        super().__init__(scope, construct_id)
        self.cluster_name = checked(self, "cluster_name", cluster_name, NAME, allow_token=False)
        names = Names(cluster_name)
        self.table = dynamodb.Table.from_table_name(self, "Table", names.table)
        self.node_logs = logs.LogGroup.from_log_group_name(self, "NodeLogs", names.node_logs)
        self.job_logs = logs.LogGroup.from_log_group_name(self, "JobLogs", names.job_logs)
        self.function_logs = logs.LogGroup.from_log_group_name(self, "FunctionLogs", names.function_logs)
        self.lustre_logs = logs.LogGroup.from_log_group_name(self, "LustreLogs", names.lustre_logs)
        self.alerts = sns.Topic.from_topic_arn(
            self, "Alerts", Stack.of(self).format_arn(service="sns", resource=names.topic)
        )


def allow_records(grantee: iam.IGrantable, cluster: IClusterState, actions: Sequence[str], *partitions: str) -> None:
    allow(
        grantee,
        [f"dynamodb:{action}" for action in actions],
        [cluster.table.table_arn],
        conditions={"ForAllValues:StringEquals": {"dynamodb:LeadingKeys": list(partitions)}},
    )
