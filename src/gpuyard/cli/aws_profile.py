"""Makes this process and its children use a named profile of the user's AWS configuration."""

from __future__ import annotations

import os
from collections.abc import Mapping

from gpuyard.profile.findings import shown
from gpuyard.util.errors import InputError
from gpuyard.util.wording import listing

# boto3, the AWS CLI or the CDK CLI prefers each of these to AWS_PROFILE. CDK also reads the AMAZON_ spellings.
_STRONGER_VARIABLES = (
    "AWS_DEFAULT_PROFILE",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_SECURITY_TOKEN",
    "AWS_CREDENTIAL_EXPIRATION",
    "AWS_ACCOUNT_ID",
    "AMAZON_ACCESS_KEY_ID",
    "AMAZON_SECRET_ACCESS_KEY",
    "AMAZON_SESSION_TOKEN",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_ROLE_ARN",
    "AWS_ROLE_SESSION_NAME",
)


def known_profiles() -> dict[str, Mapping[str, object]]:
    """Returns the settings of each profile in the AWS config and credentials files. It makes no request."""
    from botocore.session import Session

    return dict(Session().full_config["profiles"])


def _reads_environment(name: str, profiles: Mapping[str, Mapping[str, object]]) -> bool:
    """Says whether the profile, or one whose role it builds on, takes its first credentials from the environment."""
    settings = profiles.get(name, {})
    if str(settings.get("credential_source")).lower() == "environment":
        return True
    # A profile may name itself as its source, so each is visited only once.
    others = {other: profiles[other] for other in profiles if other != name}
    return "source_profile" in settings and _reads_environment(str(settings["source_profile"]), others)


def use_aws_profile(name: str) -> None:
    """Sets AWS_PROFILE, and removes the credentials in the environment, which would otherwise win over it."""
    profiles = known_profiles()
    if name not in profiles:
        file = os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")
        fix = (
            f"Use {listing(sorted(profiles))}."
            if profiles
            else f"{file} has none. Leave the option out, or create one with `aws configure sso`."
        )
        raise InputError(f"--aws-profile: there is no AWS profile {shown(name)}. {fix}")
    if _reads_environment(name, profiles):
        raise InputError(
            f"--aws-profile: {shown(name)} needs the credentials in the environment (credential_source = Environment), "
            "which this option ignores. Put them in a profile, and name that as its source_profile."
        )
    for variable in _STRONGER_VARIABLES:
        os.environ.pop(variable, None)
    os.environ["AWS_PROFILE"] = name
    if "AWS_ENDPOINT_URL" in os.environ:
        # A profile can tell the SDKs to ignore this endpoint, which would lead from an emulated account to a real one.
        os.environ.setdefault("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "false")
