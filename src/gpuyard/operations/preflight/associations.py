"""Checks that a bucket's owner, notifications, policy and key let FSx create data repository associations with it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from gpuyard.aws.clients import Aws, error_code
from gpuyard.aws.errors import describe_problem, is_denial
from gpuyard.operations.preflight.kms_keys import KEY_USE, Key, kms_actions, unusable_key
from gpuyard.operations.preflight.resource_policy import Request, Statement, applies, statements_of
from gpuyard.operations.preflight.result import Check
from gpuyard.util.wording import listing

# This name appears in the JSON report, so it cannot change.
_CHECK_NAME = "lustre link"
_FSX_NOTIFICATION = "FSx"
_FSX_EVENTS = ("s3:ObjectCreated:", "s3:ObjectRemoved:")
_NOTIFICATION_KINDS = ("TopicConfigurations", "QueueConfigurations", "LambdaFunctionConfigurations")
# The name of FSx's role contains the file system's id, and `gpuyard up` after a release creates a file system with a
# new id. So policies are evaluated for an id that none of them can name.
_FUTURE_FILE_SYSTEM = "fs-0f1e2d3c4b5a69788"
# FSx reaches S3 from outside the user's VPC, over TLS, in a role session that is called FSx.
_FSX_CONTEXT = {"aws:SourceVpc": None, "aws:SourceVpce": None, "aws:SecureTransport": "true"}
_FSX_USER_ID = "AROAOFAFUTUREROLE:FSx"
_NO_ENCRYPTION_HEADERS = dict.fromkeys(
    ("s3:x-amz-server-side-encryption", "s3:x-amz-server-side-encryption-aws-kms-key-id")
)
_NETWORK_KEYS = ("aws:sourcevpc", "aws:sourceip", "aws:vpcsourceip")
_ACCESS_FOR_FSX = (
    "s3:AbortMultipartUpload",
    "s3:DeleteObject",
    "s3:Get*",
    "s3:List*",
    "s3:PutBucketNotification",
    "s3:PutObject",
)


@dataclass(frozen=True)
class Folder:
    """A folder in S3 that the cluster uses."""

    prefix: str
    # The dataset's name, or None for a folder that the cluster also writes to.
    dataset: str | None
    auto_import: bool
    # Whether this deploy adds or changes the folder.
    is_new: bool
    # The key of a dataset's first file, if one was listed.
    sample: str | None = None

    @property
    def key_prefix(self) -> str:
        return f"{self.prefix}/" if self.prefix else ""


@dataclass(frozen=True)
class _Encryption:
    # The KMS key, or None if S3 manages the keys.
    key: str | None
    has_bucket_key: bool


@dataclass(frozen=True)
class AssociatedBucket:
    """A bucket, with the folders in it that have data repository associations.

    A problem fails the deploy only if the deploy creates one of these associations.
    """

    aws: Aws
    account: str
    name: str
    region: str
    folders: list[Folder]
    associated_before: bool
    # The id of the cluster's file system, or None if this deploy creates it.
    file_system: str | None

    def checks(self, *, listable: bool) -> list[Check]:
        """Checks the bucket. `listable` says whether the caller may list it, which the check of its owner needs."""
        if listable and (other_account := self._run(self._check_owner)):
            # Only the account that owns a bucket can read its settings, but an object still shows its KMS key.
            sampled = replace(self, folders=[folder for folder in self.folders if folder.sample])
            return other_account + self._run(sampled._check_encryption)
        found = [
            each
            for step in (self._check_notifications, self._check_policy, self._check_encryption)
            for each in self._run(step)
        ]
        return found or [Check(_CHECK_NAME, "passed", f"no notification, policy or key of {self.name} blocks FSx")]

    def _run(self, step: Callable[[], Iterator[Check]]) -> list[Check]:
        """Runs one check, and reports an AWS error as `unknown`, so that the remaining checks still run."""
        try:
            return list(step())
        except (BotoCoreError, ClientError) as error:
            if isinstance(error, ClientError) and is_denial(error):
                detail = f"you lack permission to call {error.operation_name} for {self.name}"
                return [Check(_CHECK_NAME, "unknown", detail, "Ask for that permission.")]
            return [Check(_CHECK_NAME, "unknown", f"{self.name}: {describe_problem(error)}")]

    @property
    def _arn(self) -> str:
        return f"arn:{self.aws.s3.meta.partition}:s3:::{self.name}"

    def _role(self, name: str) -> str:
        return f"arn:{self.aws.s3.meta.partition}:iam::{self.account}:role/{name}"

    def _fsx_role(self, file_system: str) -> str:
        return self._role(
            f"aws-service-role/s3.data-source.lustre.fsx.amazonaws.com/AWSServiceRoleForFSxS3Access_{file_system}"
        )

    @property
    def _deploying_role(self) -> str:
        """The ARN of the role with which CloudFormation creates an association. FSx validates its access too."""
        return self._role(f"cdk-hnb659fds-cfn-exec-role-{self.account}-{self.aws.region}")

    @property
    def _both_roles(self) -> dict[str, list[str]]:
        return {"aws:PrincipalArn": [self._fsx_role("fs-*"), self._deploying_role]}

    def _check_owner(self) -> Iterator[Check]:
        """Warns if the bucket belongs to another account."""
        try:
            self.aws.s3.head_bucket(Bucket=self.name, ExpectedBucketOwner=self.account)
        except ClientError as error:
            if error_code(error) != "403":
                raise
            statement = {
                "Effect": "Allow",
                "Principal": {"AWS": self.account},
                "Action": _ACCESS_FOR_FSX,
                "Resource": [self._arn, f"{self._arn}/*"],
                "Condition": {"ArnLike": self._both_roles},
            }
            yield Check(
                _CHECK_NAME,
                "warning",
                f"{self.name} is in another account, so its settings cannot be checked; FSx requires s3:PutObject even "
                "for a dataset's data repository association, and may refuse a bucket that you can only read",
                "Copy the data to a bucket of this account, or have the owner add this statement to its policy: "
                f"{json.dumps(statement)}",
            )

    def _check_notifications(self) -> Iterator[Check]:
        """Checks for a notification that S3 would not allow beside the bucket-wide one that automatic import adds."""
        if not (auto_imported := [folder for folder in self.folders if folder.auto_import]):
            return
        configuration: Mapping[str, Any] = self.aws.s3.get_bucket_notification_configuration(Bucket=self.name)
        overlapping = [
            each.get("Id", "without a name")
            for kind in _NOTIFICATION_KINDS
            for each in configuration.get(kind, [])
            if any(event.startswith(_FSX_EVENTS) for event in each["Events"])
        ]
        datasets = [folder.dataset for folder in auto_imported]
        if None in datasets:
            instead = "use another bucket for checkpoints"
        else:
            instead = f"set `auto_import: false` for {listing(datasets, 'and')}"
        if others := [name for name in overlapping if name != _FSX_NOTIFICATION]:
            yield Check(
                _CHECK_NAME,
                "failed",
                f"{self.name} already sends events for created or removed objects ({listing(others, 'and')}), "
                "so FSx cannot add the notification that automatic import needs",
                f"Delete that notification and send its events through EventBridge, or {instead}.",
            ).blocking_only_if(any(folder.is_new for folder in auto_imported))
        elif overlapping and not self.associated_before:
            yield Check(
                _CHECK_NAME,
                "warning",
                f"{self.name} has the FSx notification of another file system, which this one may be unable to share",
                f"If the data repository association becomes MISCONFIGURED, {instead}. "
                "Do not delete a notification that is in use.",
            )

    def _check_policy(self) -> Iterator[Check]:
        """Checks each Deny statement of the bucket policy."""
        try:
            statements = statements_of(self.aws.s3.get_bucket_policy(Bucket=self.name)["Policy"])
        except ClientError as error:
            if error_code(error) != "NoSuchBucketPolicy":
                raise
            return
        exemption = json.dumps({"ArnNotLike": self._both_roles})
        fix = f"Exempt the roles of FSx and CloudFormation, by adding to that statement's Condition: {exemption}"
        for number, statement in enumerate(statements, 1):
            if statement["Effect"] == "Deny" and (check := self._check_deny_statement(statement, number, fix)):
                yield check

    def _check_deny_statement(self, statement: Statement, number: int, fix: str) -> Check | None:
        """Reports a statement that denies, or may deny, what FSx or CloudFormation needs. Returns None otherwise."""
        what = f"statement {statement.get('Sid') or number} of the policy of {self.name}"
        keys = [key for tests in statement.get("Condition", {}).values() for key in tests]
        network_keys = [key for key in keys if key.lower().startswith(_NETWORK_KEYS)]
        reason = f", which reaches S3 from outside your VPC ({listing(network_keys, 'and')})" if network_keys else ""
        answers = [
            applies(statement, request)
            for folder in self.folders
            for request in self._fsx_requests(folder, _FUTURE_FILE_SYSTEM)
        ]
        entire_folders = (replace(folder, sample=None) for folder in self.folders)
        if True in answers and not any(
            applies(statement, request)
            for folder in entire_folders
            for request in self._fsx_requests(folder, _FUTURE_FILE_SYSTEM)
        ):
            return Check(
                _CHECK_NAME, "warning", f"{what} denies FSx some of a dataset's files, which no job could read", fix
            )
        if True in answers:
            blocks = any(
                applies(statement, request)
                for folder in self.folders
                if folder.is_new
                for request in self._fsx_requests(folder, self.file_system or _FUTURE_FILE_SYSTEM)
            )
            detail = f"{what} denies a new FSx file system{reason}"
            return Check(_CHECK_NAME, "failed", detail, fix).blocking_only_if(blocks)
        # Other conditions that cannot be evaluated, such as those on the organization or the TLS version, are common
        # and harmless.
        if network_keys and None in answers:
            return Check(_CHECK_NAME, "warning", f"{what} may deny FSx{reason}", fix)
        if self._requires_encryption_header(statement):
            detail = f"{what} denies an upload that names no encryption, and FSx leaves that to the bucket's default"
            return Check(_CHECK_NAME, "warning", f"{detail}, so checkpoints may not be exported", fix)
        validations = (
            Request(self._deploying_role, action, self._resource(action, folder), _FSX_CONTEXT)
            for folder in self.folders
            for action in ("s3:ListBucket", "s3:GetObject", "s3:PutObject")
        )
        if actions := sorted({request.action for request in validations if applies(statement, request)}):
            detail = (
                f"{what} denies CloudFormation {listing(actions, 'and')}, "
                "which FSx requires of the caller that creates a data repository association"
            )
            return Check(_CHECK_NAME, "warning", detail, fix)
        return None

    def _requires_encryption_header(self, statement: Statement) -> bool:
        """Whether the statement denies an upload that has no encryption header.

        That is only a warning, because FSx does not document which headers it sends.
        """
        return any(
            applies(statement, replace(request, context={**request.context, **_NO_ENCRYPTION_HEADERS}))
            for folder in self.folders
            for request in self._fsx_requests(folder, _FUTURE_FILE_SYSTEM)
            if request.action == "s3:PutObject"
        )

    def _fsx_requests(self, folder: Folder, file_system: str) -> list[Request]:
        """Lists the S3 requests that the role of this file system makes for a folder."""
        actions = ["s3:ListBucket", "s3:GetObject"]
        if folder.dataset is None:
            actions.append("s3:PutObject")
        if folder.auto_import:
            actions.append("s3:PutBucketNotification")
        role, context = self._fsx_role(file_system), {**_FSX_CONTEXT, "aws:userid": _FSX_USER_ID}
        return [Request(role, action, self._resource(action, folder), context) for action in actions]

    def _resource(self, action: str, folder: Folder) -> str:
        file = folder.sample or f"{folder.key_prefix}any-file"
        return f"{self._arn}/{file}" if action.endswith("Object") else self._arn

    def _check_encryption(self) -> Iterator[Check]:
        """Checks each KMS key that encrypts one of the folders."""
        by_key: dict[_Encryption, list[Folder]] = {}
        for folder in self.folders:
            by_key.setdefault(self._encryption_of(folder), []).append(folder)
        for encryption, folders in by_key.items():
            if encryption.key is None:
                continue
            key = Key(self.aws, encryption.key, self.region)
            if check := replace(self, folders=folders)._check_key(key, has_bucket_key=encryption.has_bucket_key):
                yield check

    def _encryption_of(self, folder: Folder) -> _Encryption:
        """Returns the sample object's encryption, which stays as written, or else the bucket's default."""
        if folder.sample is None:
            return self._default_encryption
        try:
            file = self.aws.s3.head_object(Bucket=self.name, Key=folder.sample)
        except ClientError:
            return self._default_encryption
        return _Encryption(file.get("SSEKMSKeyId"), file.get("BucketKeyEnabled", False))

    @cached_property
    def _default_encryption(self) -> _Encryption:
        try:
            rules = self.aws.s3.get_bucket_encryption(Bucket=self.name)["ServerSideEncryptionConfiguration"]["Rules"]
        except ClientError as error:
            if error_code(error) != "ServerSideEncryptionConfigurationNotFoundError":
                raise
            rules = []
        for rule in rules:
            default: Mapping[str, Any] = rule.get("ApplyServerSideEncryptionByDefault", {})
            if default.get("SSEAlgorithm", "").startswith("aws:kms"):
                return _Encryption(default.get("KMSMasterKeyID") or "alias/aws/s3", rule.get("BucketKeyEnabled", False))
        return _Encryption(None, has_bucket_key=False)

    def _check_key(self, key: Key, *, has_bucket_key: bool) -> Check | None:
        """Reports a key that FSx cannot, or may not be able to, use. Returns None otherwise."""
        what = f"the KMS key {key.name} of {self.name}"
        if key.is_outside(self.account):
            return Check(
                _CHECK_NAME,
                "warning",
                f"{what} is in another account, so each new file system needs a grant, also after a release",
                f"Use a key of this account, or run each time: aws kms create-grant --region {self.region} --key-id "
                f"{key.name} --grantee-principal {self._fsx_role('FILE-SYSTEM-ID')} "
                f"--operations {' '.join(KEY_USE)} CreateGrant",
            )
        try:
            arn, state = key.describe()
            if state == "AwsManaged":
                detail = f"{what} is managed by AWS, and FSx documents only SSE-S3 and customer managed keys"
                return Check(_CHECK_NAME, "warning", detail, "If files cannot be read or exported, use one of those.")
            if unusable := unusable_key(_CHECK_NAME, what, state):
                return unusable.blocking_only_if(any(folder.is_new for folder in self.folders))
            role = self._fsx_role(_FUTURE_FILE_SYSTEM)
            lacking = [
                (folder, self._missing_operations(key, folder, arn=arn, role=role, has_bucket_key=has_bucket_key))
                for folder in self.folders
            ]
        except ClientError as error:
            if not is_denial(error):
                raise
            detail = f"you lack permission to call {error.operation_name} for {what}"
            return Check(_CHECK_NAME, "unknown", detail, self._key_advice())
        if not (missing := sorted({operation for _, operations in lacking for operation in operations})):
            return None
        # Nothing can be read without Decrypt, or written without GenerateDataKey.
        blocked = [folder for folder, certain in lacking if certain.get("Decrypt") or certain.get("GenerateDataKey")]
        return Check(
            _CHECK_NAME,
            "failed" if blocked else "warning",
            f"{what} {'does' if blocked else 'may'} not allow {listing(kms_actions(missing), 'and')} to the role of a "
            "new file system, which `up` also creates after a release",
            self._key_advice(),
        ).blocking_only_if(self.file_system is None or self._blocks_now(key, arn, blocked, has_bucket_key))

    def _blocks_now(self, key: Key, arn: str, folders: list[Folder], has_bucket_key: bool) -> bool:
        """Whether the existing file system would be unable to read a folder that this deploy adds to it."""
        role = self._fsx_role(str(self.file_system))
        new = [folder for folder in folders if folder.is_new]
        if not any(
            self._missing_operations(key, folder, arn=arn, role=role, has_bucket_key=has_bucket_key).get("Decrypt")
            for folder in new
        ):
            return False
        granted = key.granted(arn, role)
        return granted is not None and "Decrypt" not in granted

    def _missing_operations(
        self, key: Key, folder: Folder, *, arn: str, role: str, has_bucket_key: bool
    ) -> dict[str, bool]:
        """Returns the KMS operations that the folder needs and the role may lack, as `Key.not_allowed` does."""
        context = {
            "aws:userid": _FSX_USER_ID,
            "kms:CallerAccount": self.account,
            "kms:ViaService": f"s3.{self.region}.amazonaws.com",
            "kms:EncryptionContext:aws:s3:arn": self._arn if has_bucket_key else self._resource("s3:GetObject", folder),
        }
        operations = KEY_USE if folder.dataset is None else ("Decrypt",)
        return key.not_allowed(arn, role, operations, context)

    def _key_advice(self) -> str:
        """Returns the fix for a key that FSx cannot use, with the statement to add to its policy."""
        statement = {
            "Effect": "Allow",
            # A Principal cannot have a wildcard in a role's name, so the condition names the roles.
            "Principal": {"AWS": "*"},
            "Action": kms_actions(KEY_USE),
            "Resource": "*",
            "Condition": {
                "ArnLike": {"aws:PrincipalArn": self._fsx_role("fs-*")},
                "StringEquals": {
                    "kms:CallerAccount": self.account,
                    "kms:ViaService": f"s3.{self.region}.amazonaws.com",
                },
                "StringLike": {"kms:EncryptionContext:aws:s3:arn": [self._arn, f"{self._arn}/*"]},
            },
        }
        has_code = any(folder.dataset is None for folder in self.folders)
        nodes = "Give each pool `policies` that allow kms:Decrypt, for the jobs' code. " if has_code else ""
        return f"{nodes}The key's policy needs this statement, and no Deny against it: {json.dumps(statement)}"
