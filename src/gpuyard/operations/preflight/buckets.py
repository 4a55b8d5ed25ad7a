"""Preflight's checks of the checkpoint bucket and the datasets: that they exist, and are where their readers are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws, error_code
from gpuyard.aws.errors import is_denial
from gpuyard.operations.preflight.associations import Folder, LinkedBucket
from gpuyard.operations.preflight.result import Check
from gpuyard.operations.preflight.scope import DeployScope
from gpuyard.profile import Profile
from gpuyard.util.names import EXPORTED_FOLDERS
from gpuyard.util.wording import nearest

# Enough to get past the empty objects that stand for folders, and to find the folder that was meant.
_KEYS_TO_LIST = 200


def buckets(aws: Aws, account: str, scope: DeployScope) -> Iterator[Check]:
    profile = scope.profile
    for bucket, folders in _folders_by_bucket(scope).items():
        needed = bool(scope.starting_pools) or any(folder.is_new for folder in folders)
        try:
            region = aws.s3.head_bucket(Bucket=bucket).get("BucketRegion", profile.region)
        except ClientError as error:
            yield _unreachable(bucket, error).blocking_only_if(needed)
            if error_code(error) != "403":
                continue
            # The caller may still be allowed to list a dataset's own folder, or to read the bucket's settings.
            headers = error.response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
            region, listable = headers.get("x-amz-bucket-region", profile.region), False
        else:
            yield _region(profile, bucket, region, folders).blocking_only_if(needed)
            listable = True
        for index, folder in enumerate(folders):
            if folder.dataset:
                check, sample = _dataset(aws, bucket, folder)
                folders[index] = replace(folder, sample=sample)
                yield check.blocking_only_if(folder.is_new)
        if profile.storage.lustre:
            linked = LinkedBucket(aws, account, bucket, region, folders, scope.has_linked(bucket), scope.file_system)
            yield from linked.checks(listable=listable)


def _folders_by_bucket(scope: DeployScope) -> dict[str, list[Folder]]:
    found: dict[str, list[Folder]] = {}
    if bucket := scope.checkpoint_bucket:
        found[bucket] = [
            Folder(f"{scope.profile.checkpoint_prefix}/{name}", None, True, scope.changes_folder(None))
            for name in EXPORTED_FOLDERS
        ]
    for name, dataset in scope.profile.storage.datasets.items():
        bucket, _, prefix = dataset.uri.removeprefix("s3://").partition("/")
        folder = Folder(prefix.strip("/"), name, dataset.auto_import, scope.changes_folder(name))
        found.setdefault(bucket, []).append(folder)
    return found


def _unreachable(bucket: str, error: ClientError) -> Check:
    if error_code(error) == "404":
        return Check("bucket", "failed", f"there is no bucket {bucket}", "Create it, or correct its name.")
    if error_code(error) == "403":
        fix = (
            "The nodes and FSx must be able to. FSx cannot if the bucket is another account's and does not allow it, "
            "or if its policy demands aws:SourceVpc or aws:SourceVpce."
        )
        return Check("bucket", "unknown", f"you may not list the bucket {bucket}", fix)
    return Check("bucket", "unknown", f"S3 answered {error_code(error)} for {bucket}", "Try again.")


def _region(profile: Profile, bucket: str, region: str, folders: list[Folder]) -> Check:
    if region != profile.region and profile.storage.lustre and any(folder.auto_import for folder in folders):
        fix = f"Use a bucket in {profile.region}; for a dataset, `auto_import: false` also does."
        return Check("bucket", "failed", f"{bucket} is in {region}, from where FSx cannot import automatically", fix)
    if region != profile.region and profile.sagemaker and not profile.storage.lustre:
        fix = f"Copy it to {profile.region}."
        return Check("bucket", "failed", f"{bucket} is in {region}, from where SageMaker does not read", fix)
    return Check("bucket", "passed", f"{bucket} is in {region}")


def _dataset(aws: Aws, bucket: str, folder: Folder) -> tuple[Check, str | None]:
    """Checks that a dataset has files, and returns the key of the first as well."""
    uri = f"s3://{bucket}/{folder.prefix}".rstrip("/")
    try:
        listed = aws.s3.list_objects_v2(Bucket=bucket, Prefix=folder.key_prefix, MaxKeys=_KEYS_TO_LIST)
    except ClientError as error:
        reason = "you may not list it" if is_denial(error) else f"S3 answered {error_code(error)}"
        return Check("dataset", "unknown", f"{folder.dataset}: {uri} cannot be checked, because {reason}"), None
    sample = next((each["Key"] for each in listed.get("Contents", []) if not each["Key"].endswith("/")), None)
    if sample or listed.get("IsTruncated"):
        return Check("dataset", "passed", f"{folder.dataset}: {uri}/ has files"), sample
    return _empty_dataset(aws, bucket, folder, uri), None


def _empty_dataset(aws: Aws, bucket: str, folder: Folder, uri: str) -> Check:
    """Lustre, the nodes and SageMaker all take a dataset's URI as a folder, so anything else would arrive empty."""
    parent = folder.prefix[: folder.prefix.rfind("/") + 1]
    is_object, neighbours = _look_around(aws, bucket, folder.prefix, parent)
    if is_object:
        return Check(
            "dataset",
            "failed",
            f"{folder.dataset}: {uri} is one object and not a folder, so the dataset would be empty",
            f"Name the folder that holds it, s3://{bucket}/{parent}, or move it into a folder of its own.",
        )
    meant = nearest(folder.prefix.removeprefix(parent), neighbours)
    suggestion = f"Did you mean s3://{bucket}/{parent}{meant}? " if meant else ""
    # Only a warning, since the data may be uploaded after the deploy.
    fix = f"{suggestion}Correct storage.datasets.{folder.dataset}, or upload the data."
    return Check("dataset", "warning", f"{folder.dataset}: there are no files under {uri}/", fix)


def _look_around(aws: Aws, bucket: str, prefix: str, parent: str) -> tuple[bool, list[str]]:
    """Whether `prefix` is an object's key, and the names of the other folders in `parent`."""
    try:
        # A key is listed before all the keys that begin with it.
        first = aws.s3.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1).get("Contents", [])
        if first and first[0]["Key"] == prefix:
            return True, []
        beside = aws.s3.list_objects_v2(Bucket=bucket, Prefix=parent, Delimiter="/", MaxKeys=_KEYS_TO_LIST)
    except ClientError as error:
        if not is_denial(error):
            raise
        return False, []
    folders = [each["Prefix"].removesuffix("/") for each in beside.get("CommonPrefixes", [])]
    return False, [each.removeprefix(parent) for each in folders if each != prefix]
