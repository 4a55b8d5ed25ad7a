import boto3
import pytest

from gpuyard.aws.clients import Aws
from gpuyard.aws.identity import caller_name, person_of

ROLE = "arn:aws:sts::123456789012:assumed-role"


@pytest.mark.parametrize(
    ("arn", "person"),
    [
        ("arn:aws:iam::123456789012:user/ana", "ana"),
        ("arn:aws-us-gov:iam::123456789012:user/research/vision/ana", "ana"),
        (f"{ROLE}/AWSReservedSSO_Research_0123456789abcdef/ana@example.com", "ana@example.com"),
        (f"{ROLE}/Research/botocore-session-1798723427", "Research"),
        (f"{ROLE}/Research/1798723427000000000", "Research"),
        (f"{ROLE}/AWSReservedSSO_Research_0123456789abcdef/4021300001", "4021300001"),
        (f"{ROLE}/Research/40213", "40213"),
        ("arn:aws:sts::123456789012:federated-user/ana", "ana"),
        ("arn:aws:iam::123456789012:root", "root"),
    ],
)
def test_a_person_is_named_as_their_colleagues_know_them(arn, person):
    assert person_of(arn) == person


def test_the_sandbox_tells_people_apart_by_their_keys_and_their_role_sessions(aws):
    def name(*credentials):
        return caller_name(Aws(session=boto3.Session(*credentials, region_name=aws.region)))

    given = aws.sts.assume_role(RoleArn="arn:aws:iam::123456789012:role/Research", RoleSessionName="ben")["Credentials"]
    assert name("ana", "any") == "ana"
    assert name(given["AccessKeyId"], given["SecretAccessKey"], given["SessionToken"]) == "ben"
