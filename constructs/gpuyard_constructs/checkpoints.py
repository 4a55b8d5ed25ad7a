"""The folder in S3 that outlives the cluster."""

from __future__ import annotations

from aws_cdk import Duration, RemovalPolicy
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3 as s3

from constructs import Construct
from gpuyard.profile.aws_values import PREFIX
from gpuyard.profile.model import DEFAULT_KEEP_DELETED_DAYS
from gpuyard.profile.values import whole_number
from gpuyard.util.names import CODE_FOLDER, EXPORTED_FOLDERS
from gpuyard_constructs._arguments import checked
from gpuyard_constructs._permissions import acknowledge, allow_s3_folders


class CheckpointStore(Construct):
    """`checkpoints/`, `work/` and `code/` under `prefix`, in your bucket or in a new one that is never deleted.

    `export_deletions` lets an `rm` on Lustre reach the bucket. By default it does so only in a new bucket, whose
    versioning can undo it for `keep_deleted_days`.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        prefix: str,
        bucket: s3.IBucket | None = None,
        export_deletions: bool | None = None,
        keep_deleted_days: int | None = None,
    ) -> None:
        super().__init__(scope, id)
        if bucket and keep_deleted_days is not None:
            raise ValueError(f"{self.node.path}: keep_deleted_days has no effect on your own bucket. Remove it.")
        self.prefix = checked(self, "prefix", prefix, PREFIX)
        days = DEFAULT_KEEP_DELETED_DAYS if keep_deleted_days is None else keep_deleted_days
        checked(self, "keep_deleted_days", days, whole_number(1, 3650))
        self.export_deletions = bucket is None if export_deletions is None else export_deletions
        self.bucket = bucket or self._new_bucket(days)

    def _new_bucket(self, keep_deleted_days: int) -> s3.IBucket:
        bucket = s3.Bucket(
            self,
            "Bucket",
            versioned=True,
            encryption=s3.BucketEncryption.S3_MANAGED,
            enforce_ssl=True,
            block_public_access=s3.BlockPublicAccess.BLOCK_ALL,
            lifecycle_rules=[
                s3.LifecycleRule(
                    id="old-versions-and-broken-uploads",
                    noncurrent_version_expiration=Duration.days(keep_deleted_days),
                    expired_object_delete_marker=True,
                    abort_incomplete_multipart_upload_after=Duration.days(3),
                )
            ],
        )
        # The policy stays too, or the bucket that is left would accept plain HTTP.
        for kept in (bucket, bucket.policy):
            assert kept is not None
            kept.apply_removal_policy(RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE)
        acknowledge(bucket, "S1", "Access logs would need a second bucket that also outlives the cluster.")
        return bucket

    def grant_read_write(self, grantee: iam.IGrantable) -> None:
        """What a job needs: read and write checkpoints and work, and read code."""
        allow_s3_folders(grantee, self.bucket, [f"{self.prefix}/{name}" for name in EXPORTED_FOLDERS], write=True)
        allow_s3_folders(grantee, self.bucket, [f"{self.prefix}/{CODE_FOLDER}"], write=False)
