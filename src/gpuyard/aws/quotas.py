"""Reads a limit from Service Quotas, and words the command that asks for a higher one."""

from __future__ import annotations

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws, error_code


def read_quota(aws: Aws, service: str, code: str) -> tuple[str, int]:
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
