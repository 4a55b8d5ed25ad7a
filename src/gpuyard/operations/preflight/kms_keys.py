"""Checks the KMS key that encrypts the nodes' volumes. The check of a bucket's key shares `Key` and its helpers."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws, error_code
from gpuyard.aws.errors import is_denial
from gpuyard.hardware.images import PRESETS
from gpuyard.operations.preflight.resource_policy import Request, allows, statements_of
from gpuyard.operations.preflight.result import Check
from gpuyard.operations.preflight.scope import DeployScope
from gpuyard.util.wording import listing

# The guides of Auto Scaling and FSx both require a key to allow these operations. Their wildcards are expanded here.
KEY_USE = (
    "Encrypt",
    "Decrypt",
    "ReEncryptFrom",
    "ReEncryptTo",
    "GenerateDataKey",
    "GenerateDataKeyWithoutPlaintext",
    "DescribeKey",
)
_FOR_AUTO_SCALING = (*KEY_USE, "CreateGrant")
# No encrypted volume can be created and attached without these.
_ESSENTIAL_FOR_VOLUMES = {"Decrypt", "GenerateDataKeyWithoutPlaintext", "CreateGrant"}


@dataclass(frozen=True)
class Key:
    """A KMS key. `name` is its ARN, its id or an alias in `region`."""

    aws: Aws
    name: str
    region: str

    def is_outside(self, account: str) -> bool:
        """Whether the key belongs to another account than this one."""
        return self.name.startswith("arn:") and self.name.split(":")[4] != account

    def describe(self) -> tuple[str, str]:
        """Returns the key's ARN and its state, with the states `AwsManaged` and `Deleted` added to those of KMS."""
        # KMS is not called for this alias, because DescribeKey creates an AWS managed key that does not exist yet.
        if "alias/aws/" in self.name:
            return self.name, "AwsManaged"
        try:
            found = self.aws.client("kms", self.region).describe_key(KeyId=self.name)["KeyMetadata"]
        except ClientError as error:
            if error_code(error) != "NotFoundException":
                raise
            return self.name, "Deleted"
        return found["Arn"], "AwsManaged" if found.get("KeyManager") == "AWS" else found["KeyState"]

    def not_allowed(
        self, arn: str, role: str, operations: Sequence[str], context: Mapping[str, str]
    ) -> dict[str, bool]:
        """Returns the operations that the key's policy may not allow the role, each with whether that is certain."""
        policy = self.aws.client("kms", self.region).get_key_policy(KeyId=arn, PolicyName="default")["Policy"]
        statements = statements_of(policy)
        answers = {each: allows(statements, Request(role, f"kms:{each}", arn, context)) for each in operations}
        return {operation: answer is False for operation, answer in answers.items() if not answer}

    def granted(self, arn: str, role: str) -> set[str] | None:
        """Returns the operations that grants allow the role, or None if the caller may not list the grants."""
        try:
            pages = self.aws.client("kms", self.region).get_paginator("list_grants").paginate(KeyId=arn)
            grants = pages.search("Grants[]")
            return {each for grant in grants if grant.get("GranteePrincipal") == role for each in grant["Operations"]}
        except ClientError as error:
            if not is_denial(error):
                raise
            return None


def unusable_key(check: str, what: str, state: str) -> Check | None:
    """Returns a failed check with the name `check` if a key in this state cannot be used, or else None."""
    if state in ("Enabled", "Updating", "AwsManaged"):
        return None
    return Check(check, "failed", f"{what} is in the state {state}", "Enable the key in KMS, or use another.")


def kms_actions(operations: Sequence[str]) -> list[str]:
    return [f"kms:{operation}" for operation in operations]


def volume_key(aws: Aws, account: str, scope: DeployScope) -> Iterator[Check]:
    """Checks that Auto Scaling may use the account's default EBS key, without which no node can launch."""
    if not scope.profile.compute:
        return
    # A custom image may have an encrypted snapshot, whose key is then used instead of the default.
    starts_preset = any(pool.name in scope.starting_pools and pool.ami in PRESETS for pool in scope.profile.compute)
    key = Key(aws, aws.ec2.get_ebs_default_kms_key_id()["KmsKeyId"], scope.profile.region)
    role = (
        f"arn:{aws.ec2.meta.partition}:iam::{account}:role/aws-service-role/"
        "autoscaling.amazonaws.com/AWSServiceRoleForAutoScaling"
    )
    cross_account = key.is_outside(account)
    check = _cross_account_volume_key(key, role) if cross_account else _own_volume_key(key, role, account)
    if check and check.result == "failed" and not starts_preset:
        yield Check(check.name, "warning", f"{check.detail}; no node can launch with it", check.fix)
    elif check:
        yield check


def _cross_account_volume_key(key: Key, role: str) -> Check:
    """Checks only the grants of another account's key. Its policy cannot be read, and a grant is needed anyway."""
    what = f"the default EBS key {key.name}"
    granted = key.granted(key.name, role)
    if granted is not None and granted >= set(_FOR_AUTO_SCALING):
        return Check("volume key", "passed", f"Auto Scaling has a grant for {what}")
    return Check(
        "volume key",
        "warning",
        f"{what} is in another account, and no grant that lets Auto Scaling use it can be seen",
        f"Once its policy lets this account create grants, run: aws kms create-grant --region {key.region} "
        f"--key-id {key.name} --grantee-principal {role} --operations {' '.join(_FOR_AUTO_SCALING)}",
    )


def _own_volume_key(key: Key, role: str, account: str) -> Check | None:
    """Checks the state, policy and grants of a key in this account. An AWS managed key needs no check."""
    arn, state = key.describe()
    what = f"the default EBS key {arn}"
    if state == "AwsManaged":
        return None
    if unusable := unusable_key("volume key", what, state):
        return unusable
    context = {
        "kms:CallerAccount": account,
        "kms:ViaService": f"ec2.{key.region}.amazonaws.com",
        "kms:GrantIsForAWSResource": "true",
    }
    lacking = key.not_allowed(arn, role, _FOR_AUTO_SCALING, context)
    granted = key.granted(arn, role) if lacking else set()
    if not (missing := [operation for operation in lacking if operation not in (granted or ())]):
        return Check("volume key", "passed", f"Auto Scaling may use {what}")
    certain = granted is not None and any(lacking[each] for each in _ESSENTIAL_FOR_VOLUMES.intersection(missing))
    statement = {"Effect": "Allow", "Principal": {"AWS": role}, "Resource": "*"}
    statements: list[Mapping[str, object]] = []
    if use := [operation for operation in missing if operation != "CreateGrant"]:
        statements.append(statement | {"Action": kms_actions(use)})
    if "CreateGrant" in missing:
        only_for_aws = {"Bool": {"kms:GrantIsForAWSResource": "true"}}
        statements.append({**statement, "Action": "kms:CreateGrant", "Condition": only_for_aws})
    return Check(
        "volume key",
        "failed" if certain else "warning",
        f"{what} {'does' if certain else 'may'} not allow Auto Scaling {listing(kms_actions(missing), 'and')}",
        "If the role does not exist yet, run `aws iam create-service-linked-role --aws-service-name "
        "autoscaling.amazonaws.com`. Exempt it from any Deny in the key's policy, and add these statements: "
        f"{json.dumps(statements)}",
    )
