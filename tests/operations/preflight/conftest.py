import pytest

from tests.support.accounts import answer_with
from tests.support.preflight import running


@pytest.fixture
def empty(aws):
    """An account in which the other tests' instances do not show."""
    answer_with(aws.ec2, "DescribeCapacityReservations", {"CapacityReservations": []})
    answer_with(aws.ec2, "DescribeInstances", running())
    return aws
