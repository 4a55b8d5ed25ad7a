"""Reads a limit from Service Quotas, and builds the command that requests an increase."""

from __future__ import annotations

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws, error_code


def read_quota(aws: Aws, service: str, code: str) -> tuple[str, int]:
    """Returns a quota's name and value. It falls back to AWS's default if the account has no value of its own."""
    try:
        quota = aws.service_quotas.get_service_quota(ServiceCode=service, QuotaCode=code)["Quota"]
    except ClientError as error:
        if error_code(error) != "NoSuchResourceException":
            raise
        quota = aws.service_quotas.get_aws_default_service_quota(ServiceCode=service, QuotaCode=code)["Quota"]
    return quota["QuotaName"], int(quota["Value"])


def increase_command(region: str, service: str, code: str, value: object) -> str:
    return (
        f"aws service-quotas request-service-quota-increase --region {region} "
        f"--service-code {service} --quota-code {code} --desired-value {value}"
    )
