"""What all of a cluster's stacks have in common."""

from __future__ import annotations

from collections.abc import Sequence

from aws_cdk import App, Environment, Stack, Tags
from aws_cdk import aws_iam as iam

from constructs import Construct
from gpuyard.profile import Profile
from gpuyard.util.names import CLUSTER_TAG, Names, StackKind


class ClusterStack(Stack):
    def __init__(self, app: App, profile: Profile, kind: StackKind, description: str) -> None:
        super().__init__(
            app,
            Names(profile.name).stack(kind),
            description=f"gpuyard cluster {profile.name}: {description}",
            # Never the account that happens to be signed in, or the same profile would give other bytes.
            env=Environment(account=profile.account, region=profile.region),
            tags={CLUSTER_TAG: profile.name},
        )
        for key, value in {CLUSTER_TAG: profile.name, **profile.tags}.items():
            Tags.of(self).add(key, value)


def existing_policies(scope: Construct, arns: Sequence[str]) -> list[iam.IManagedPolicy]:
    return [iam.ManagedPolicy.from_managed_policy_arn(scope, f"Policy{index}", arn) for index, arn in enumerate(arns)]
