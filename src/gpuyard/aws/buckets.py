"""Questions about S3 buckets."""

from __future__ import annotations

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws


def bucket_region(aws: Aws, name: str) -> str | None:
    """None if that cannot be found out, which whoever reads the bucket will then report."""
    try:
        return aws.s3.head_bucket(Bucket=name).get("BucketRegion")
    except ClientError:
        return None
