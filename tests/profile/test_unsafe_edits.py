import pytest

from gpuyard.profile.unsafe_edits import refusals
from tests.support.profiles import OWN_NETWORK, RESERVATION, make_profile, pool

DEPLOYED = {"storage__lustre": {"capacity_gib": 19200}, "storage__datasets__c4": "s3://corp-data/c4"}


def refused(edits, stacks=("base", "lustre", "compute"), running=("main",)):
    found = refusals(make_profile(**DEPLOYED | edits), dict.fromkeys(stacks, make_profile(**DEPLOYED)), running)
    return {refusal.field: refusal.first for refusal in found}


@pytest.mark.parametrize(
    ("edits", "field"),
    [
        ({"network__zone": "use1-az2"}, "network.zone"),
        ({"network__cidr": "10.1.0.0/16"}, "network.cidr"),
        ({"network__egress": "endpoints"}, "network.egress"),
        ({"network": OWN_NETWORK}, "network.vpc_id"),
        ({"storage__lustre__type": "scratch"}, "storage.lustre.type"),
        ({"storage__lustre__throughput_per_tib": 500}, "storage.lustre.throughput_per_tib"),
        ({"storage__lustre__efa": True}, "storage.lustre.efa"),
        ({"storage__lustre__capacity_gib": 2400}, "storage.lustre.capacity_gib"),
        ({"storage__lustre": None}, "storage.lustre"),
        ({"storage__checkpoints__bucket": "other"}, "storage.checkpoints.bucket"),
        ({"storage__checkpoints__prefix": "other"}, "storage.checkpoints.prefix"),
        ({"storage__datasets__c4": "s3://corp-data/c5"}, "storage.datasets.c4"),
        ({"storage__datasets": {"renamed": "s3://corp-data/c4"}}, "storage.datasets.renamed"),
    ],
)
def test_these_need_a_release_even_when_parked(edits, field):
    assert refused(edits, running=())[field] == "gpuyard release demo"
    assert refused(edits, stacks=["base"], running=()) == {}


@pytest.mark.parametrize(
    ("edits", "field"),
    [
        ({"compute__name": "renamed"}, "compute.main"),
        ({"compute": [pool("other")]}, "compute.main"),
        ({"compute__purchase": "spot"}, "compute.main.purchase"),
        (
            {"compute__purchase": "reservation", "compute__reservation_id": RESERVATION},
            "compute.main.reservation_id",
        ),
        ({"compute__instance_type": "p5en.48xlarge"}, "compute.main.instance_type"),
        ({"compute__efa": False}, "compute.main.efa"),
        ({"compute__placement_group": "ours"}, "compute.main.placement_group"),
    ],
)
def test_these_need_the_pool_parked(edits, field):
    assert refused(edits)[field] == "gpuyard park demo --pool main"
    assert refused(edits, running=()) == {}


@pytest.mark.parametrize(
    "edits",
    [
        {},
        {"compute__nodes": 16},
        {"compute__ami": "base-ubuntu-22.04"},
        {"compute": [pool("main"), pool("added")]},
        {"tags": {"owner": "someone-else"}},
        {"storage__lustre__capacity_gib": 21600},
        {"storage__datasets": {"another": "s3://corp-data/c40"}},
        {
            "network__cidr": "10.0.0.0/16",
            "storage__lustre__throughput_per_tib": 250,
            "compute__efa": True,
            "storage__checkpoints__prefix": "demo",
        },
    ],
)
def test_these_are_safe_under_running_nodes(edits):
    assert refused(edits) == {}


def test_lustre_cannot_be_added_under_running_nodes():
    deployed = dict.fromkeys(("base", "compute"), make_profile())
    assert [refusal.field for refusal in refusals(make_profile(**DEPLOYED), deployed, ["main"])] == ["storage.lustre"]
    assert refusals(make_profile(**DEPLOYED), deployed, []) == []
