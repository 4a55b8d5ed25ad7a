"""Names the person behind the caller's AWS credentials."""

from __future__ import annotations

import re

from gpuyard.aws.clients import Aws

# The SDKs make up such a session name if the user gives none, and a new one for each session.
_MADE_UP_SESSION_NAME = re.compile(r"((botocore-session|AWS-CLI-session|aws-sdk-\w+(-session)?|aws-go-sdk)-)?\d{10,}")


def person_of(arn: str) -> str:
    """Returns an IAM user's name, or a role session's name, which IAM Identity Center sets to the user's."""
    kind, *path = arn.split(":", 5)[5].split("/")
    is_single_sign_on = kind == "assumed-role" and path[0].startswith("AWSReservedSSO_")
    if kind == "assumed-role" and not is_single_sign_on and _MADE_UP_SESSION_NAME.fullmatch(path[-1]):
        return path[0]
    return path[-1] if path else kind


def caller_name(aws: Aws) -> str:
    """Returns the name under which the caller's jobs are recorded. The call needs no permission."""
    return person_of(aws.sts.get_caller_identity()["Arn"])
