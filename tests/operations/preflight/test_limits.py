import pytest
from botocore.exceptions import EndpointConnectionError

from tests.support.accounts import answer_with, deploy_template
from tests.support.preflight import checks, deployed, results


def test_a_member_account_is_sent_to_the_management_account_for_its_cost_tags(empty):
    denial = "AccessDeniedException: Linked account doesn't have access to cost allocation tags."
    answer_with(empty.client("ce"), "ListCostAllocationTags", denial)
    (check,) = checks(empty, "cost tags")
    assert (check.result, "management" in check.detail, "gpuyard:cluster" in check.fix) == ("unknown", True, True)


def test_lustres_quota_counts_the_other_file_systems_of_its_type_on_every_page(empty):
    def file_system(gib, kind="PERSISTENT_2", cluster="other"):
        return {
            "StorageCapacity": gib,
            "LustreConfiguration": {"DeploymentType": kind},
            "Tags": [{"Key": "gpuyard:cluster", "Value": cluster}],
        }

    first = {
        "FileSystems": [file_system(48000), file_system(9600, "SCRATCH_2"), {"StorageCapacity": 32}],
        "NextToken": "next",
    }
    answer_with(
        empty.fsx,
        "DescribeFileSystems",
        first,
        {"FileSystems": [file_system(48000), file_system(2400, cluster="demo")]},
    )
    (check,) = checks(empty, "lustre quota", storage__lustre={"capacity_gib": 7200})
    assert (check.result, check.fix.endswith("fsx --quota-code L-8F1B9C74 --desired-value 103200")) == ("failed", True)


def test_sagemakers_quotas_are_found_by_name_on_any_page_or_among_the_defaults(empty):
    def page(name, value, **more):
        return {"Quotas": [{"QuotaName": name, "QuotaCode": "L-1", "Value": value}], **more}

    own = [page("other", 0, NextToken="next"), page("ml.p5.48xlarge for training job usage", 4)]
    answer_with(empty.service_quotas, "ListServiceQuotas", *own)
    defaults = [
        page("ml.p5.48xlarge for training job usage", 0, NextToken="next"),
        page("Number of instances across all training jobs", 2, NextToken="last"),
        page("Longest run time for a training job", 432000),
    ]
    answer_with(empty.service_quotas, "ListAWSDefaultServiceQuotas", *defaults)
    found = checks(
        empty, "sagemaker quota", sagemaker={"instance_type": "ml.p5.48xlarge", "nodes": 4, "max_runtime": "7d"}
    )
    assert [check.result for check in found] == ["passed", "unknown", "warning", "warning"]
    assert found[-1].fix.endswith("--desired-value 604800")


@pytest.mark.parametrize(
    ("status", "result", "words"),
    [("Active", "passed", None), ("Inactive", "warning", "Now"), (None, "warning", "A day after")],
)
def test_the_cost_tags_must_be_activated(empty, status, result, words):
    first = {
        "CostAllocationTags": [{"TagKey": f"gpuyard:{key}", "Status": "Active"} for key in ("cluster", "pool")],
        "NextToken": "n",
    }
    second = {"CostAllocationTags": [{"TagKey": "owner", "Status": status}] * bool(status)}
    answer_with(empty.client("ce", "us-east-1"), "ListCostAllocationTags", first, second)
    (check,) = checks(empty, "cost tags", tags={"owner": "ml"})
    assert check.result == result
    assert words is None or (check.fix.startswith(words) and check.fix.endswith("status 'TagKey=owner,Status=Active'"))


CAP = {"teardown__monthly_cap_usd": 5000}
NO_BUDGETS = (
    "AccessDeniedException: Account 123456789012 is a linked account. To enable budgets for your account, "
    "ask the payer account to enable budgets first."
)


@pytest.mark.parametrize(
    ("answer", "result"),
    [
        (NO_BUDGETS, "failed"),
        ("AccessDeniedException: not authorized, with an explicit deny in a service control policy", "warning"),
        ("AccessDeniedException", "unknown"),
    ],
)
def test_an_account_that_may_be_refused_a_budget_is_told_how_to_do_without(empty, answer, result):
    answer_with(empty.client("budgets"), "DescribeBudgets", answer)
    (check,) = checks(empty, "budget", **CAP)
    assert (check.result, "`teardown.budget: false`" in check.fix) == (result, True)
    assert checks(empty, "budget", **CAP, teardown__budget=False) == checks(empty, "budget") == []


def test_a_network_that_does_not_reach_budgets_stops_nothing(empty):
    def unreachable(**_request):
        raise EndpointConnectionError(endpoint_url="the endpoint of Budgets")

    empty.client("budgets").meta.events.register("before-call.*.DescribeBudgets", unreachable)
    assert results(checks(empty, "budget", **CAP)) == ["unknown"]


def test_an_account_with_budgets_passes(empty):
    assert results(checks(empty, "budget", **CAP)) == ["passed"]


@pytest.mark.parametrize(("amount", "result"), [(None, "failed"), (4000, "failed"), (5000, "warning")])
def test_budgets_are_needed_unless_the_teardown_stack_has_that_budget_already(empty, amount, result):
    edits = deployed(empty, ["base"], **CAP)
    budget = {"BudgetType": "COST", "TimeUnit": "MONTHLY", "BudgetLimit": {"Amount": amount, "Unit": "USD"}}
    only = {"Type": "AWS::Budgets::Budget", "Properties": {"Budget": budget}} if amount else {"Type": "AWS::SNS::Topic"}
    tags = [{"Key": "gpuyard:cluster", "Value": edits["name"]}]
    assert deploy_template(empty, f"{edits['name']}-teardown", {"Resources": {"Only": only}}, tags) == "CREATE_COMPLETE"
    answer_with(empty.client("budgets"), "DescribeBudgets", NO_BUDGETS)
    assert results(checks(empty, "budget", **edits)) == [result]
