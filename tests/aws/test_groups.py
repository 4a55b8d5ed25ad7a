"""The calls with which a pool is resized, and how a launch that gave no node is explained."""

import pytest
from botocore.exceptions import ClientError

from gpuyard.aws.groups import Group, Groups
from tests.support.accounts import answer_with


def calls_of_resize(aws, group, nodes, denied=""):
    calls = []
    aws.autoscaling.meta.events.register(
        "provide-client-params", lambda params, model, **_: calls.append((model.name, dict(params)))
    )
    for operation in ("SetDesiredCapacity", "UpdateAutoScalingGroup", "ResumeProcesses"):
        answer_with(aws.autoscaling, operation, "AccessDenied" if operation == denied else {})
    try:
        Groups(aws, "demo").resize(group, nodes)
    except ClientError:
        calls.append(("refused", {"AutoScalingGroupName": ""}))
    return [(name, *list(given.values())[1:]) for name, given in calls]


@pytest.mark.parametrize(
    ("limits", "nodes", "denied", "calls"),
    [
        # The update may check that its caller could launch instances, which the teardown Lambda cannot.
        ({}, 0, "UpdateAutoScalingGroup", [("SetDesiredCapacity", 0)]),
        ({"minimum": 1}, 0, "", [("SetDesiredCapacity", 1), ("UpdateAutoScalingGroup", 0, 0)]),
        (
            {"minimum": 1},
            0,
            "UpdateAutoScalingGroup",
            [("SetDesiredCapacity", 1), ("UpdateAutoScalingGroup", 0, 0), ("refused",)],
        ),
        ({"maximum": 4}, 8, "", [("SetDesiredCapacity", 4), ("UpdateAutoScalingGroup", 8, 0, 8)]),
        ({}, 0, "SetDesiredCapacity", [("SetDesiredCapacity", 0), ("UpdateAutoScalingGroup", 0, 0)]),
        ({"suspended": ("Launch", "AZRebalance")}, 2, "", [("SetDesiredCapacity", 2), ("ResumeProcesses", ["Launch"])]),
        (
            {"suspended": ("Launch", "Terminate")},
            0,
            "",
            [("SetDesiredCapacity", 0), ("ResumeProcesses", ["Terminate"])],
        ),
    ],
)
def test_a_resize_lifts_only_what_stands_in_its_way(aws, limits, nodes, denied, calls):
    assert calls_of_resize(aws, Group("group", "main", 4, [], **limits), nodes, denied) == calls


@pytest.mark.parametrize(
    ("status", "message", "words"),
    [
        ("Failed", "Insufficient capacity", "Insufficient capacity"),
        ("Cancelled", "Client.InternalError: Client error on launch", "default EBS key"),
        ("Cancelled", "Client.InvalidKMSKey.InvalidState: The KMS key is in an incorrect state", "default EBS key"),
    ],
)
def test_a_launch_that_was_cancelled_is_explained_like_one_that_failed(aws, status, message, words):
    activities = [{"StatusCode": "InProgress"}, {"StatusCode": status, "StatusMessage": message}]
    answer_with(aws.autoscaling, "DescribeScalingActivities", {"Activities": activities})
    assert words in Groups(aws, "demo").launch_failure(Group("group", "main", 4, []))
