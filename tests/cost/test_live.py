import csv
import json
import runpy
import shutil
from datetime import date

import pytest

from gpuyard.cli.commands import cost as costing
from gpuyard.cost.live import ActualMonth, LivePrices, actual_cost
from gpuyard.hardware.prices import Price
from tests.support.accounts import answer_with
from tests.support.profiles import ROOT, write_profile
from tests.support.service_model import input_shape, violations

TODAY = date(2027, 1, 31)


def product(usage, *tiers):
    dimensions = {str(start): {"beginRange": str(start), "pricePerUnit": {"USD": usd}} for start, usd in tiers}
    return json.dumps(
        {"product": {"attributes": {"usagetype": usage}}, "terms": {"OnDemand": {"a": {"priceDimensions": dimensions}}}}
    )


def checking(client, service):
    """Holds each request against the service's model."""

    def check(params, model, **_):
        assert list(violations(params, input_shape(service, model.name))) == []

    client.meta.events.register("provide-client-params", check)
    return client


@pytest.mark.parametrize(
    ("key", "pages", "expected"),
    [
        (
            ("ec2", "p5.48xlarge"),
            [[product("EU-Reservation:p5.48xlarge", (0, "1"))], [product("EU-BoxUsage:p5.48xlarge", (0, "60"))]],
            60,
        ),
        (
            ("sagemaker", "ml.p5.48xlarge"),
            [[product("EUW1-SpotTrain:ml.p5.48xlarge", (0, "9")), product("EUW1-Train:ml.p5.48xlarge", (0, "70"))]],
            70,
        ),
        (("cloudwatch", "metric"), [[product("CW:MetricMonitorUsage", (10000, "0.1"), (10, "0.3"), (0, "0.0"))]], 0.3),
        (("fsx_lustre", "SCRATCH_2"), [[product("EU-Storage", (0, "0.1")), product("EU-Storage", (0, "0.2"))]], None),
        (("ec2", "p5e.48xlarge"), [[product("EU-BoxUsage:p5e.48xlarge", (0, "0.0000"))]], None),
    ],
)
def test_a_live_price_is_the_one_product_that_fits_and_else_unknown(aws, key, pages, expected):
    answers = [{"PriceList": page, **({"NextToken": "next"} if page is not pages[-1] else {})} for page in pages]
    answer_with(checking(aws.client("pricing", "us-east-1"), "pricing"), "GetProducts", *answers)
    assert LivePrices(aws, TODAY).fetch(*key, "eu-west-1") == (expected and Price(expected, "2027-01-31"))


def test_spot_is_the_range_in_the_clusters_zone_and_a_block_has_no_live_price(aws):
    history = [
        {"SpotPrice": str(usd), "AvailabilityZoneId": zone}
        for usd, zone in [(20, "az6"), (5, "az1"), (40, "az6"), (22, "az6")]
    ]
    answer_with(
        aws.ec2,
        "DescribeSpotPriceHistory",
        {"SpotPriceHistory": history[:2], "NextToken": "n"},
        {"SpotPriceHistory": history[2:]},
    )
    live = LivePrices(aws, TODAY, "az6")
    found = [
        live.fetch("ec2", "p5.48xlarge", "us-east-1", kind)
        for kind in ("spot_min", "spot_median", "spot_max", "capacity_block")
    ]
    assert found == [*(Price(usd, "2027-01-31") for usd in (20, 22, 40)), None]


def test_live_says_where_it_falls_back_and_prices_each_profile_in_its_own_zone(aws, tmp_path, monkeypatch, capsys):
    history = [{"SpotPrice": usd, "AvailabilityZoneId": zone} for usd, zone in [("20", "use1-az6"), ("30", "use1-az2")]]
    answer_with(aws.ec2, "DescribeSpotPriceHistory", {"SpotPriceHistory": history})
    answer_with(aws.client("pricing"), "GetProducts", {"PriceList": []})
    monkeypatch.setattr(costing, "connect", lambda region: aws)
    old = write_profile(tmp_path, compute__purchase="spot", network__zone="use1-az2").rename(tmp_path / "old.json")
    costing.cost(write_profile(tmp_path, compute__purchase="spot"), against=old, live=True, as_json=True)
    report, warnings = capsys.readouterr()
    assert json.loads(report)["against"]["change"]["running"] == -20
    assert ("no price for ebs gp3" in warnings, "dashboard" in warnings, "p5" in warnings) == (True, False, False)


def test_the_refresh_changes_only_what_aws_gives(aws, tmp_path):
    script = runpy.run_path(str(ROOT / "scripts/refresh_prices.py"))
    answer_with(
        aws.client("pricing", "us-east-1"), "GetProducts", {"PriceList": [product("BoxUsage:p5.48xlarge", (0, "50"))]}
    )
    answer_with(aws.ec2, "DescribeSpotPriceHistory", {"SpotPriceHistory": []})
    script["refresh"](
        table := shutil.copy(script["TABLE"], tmp_path / "prices.csv"), LivePrices(aws, TODAY), ["us-east-1"]
    )
    old, new = (set(map(tuple, csv.reader(file.read_text().splitlines()))) for file in (script["TABLE"], table))
    assert new - old == {
        ("ec2", "p5.48xlarge", "us-east-1", "instance-hour", "50.0", "on_demand", "2027-01-31", "AWS Pricing API")
    }
    assert len(new) == len(old)


def test_the_actual_cost_is_summed_over_pages(aws):
    def month(start, estimated, **services):
        groups = [{"Keys": [name], "Metrics": {"UnblendedCost": {"Amount": usd}}} for name, usd in services.items()]
        return {"TimePeriod": {"Start": start}, "Estimated": estimated, "Groups": groups}

    client, asked = checking(aws.client("ce", "us-east-1"), "ce"), []
    client.meta.events.register("provide-client-params", lambda params, **_: asked.append(params))
    first = {
        "ResultsByTime": [month("2026-12-01", False, EC2="10.004"), month("2027-01-01", True, S3="1")],
        "NextPageToken": "n",
    }
    answer_with(client, "GetCostAndUsage", first, {"ResultsByTime": [month("2027-01-01", True, EC2="7.5")]})
    assert list(actual_cost(aws, "demo", TODAY)) == [
        ActualMonth("2026-12", 10, {"EC2": 10}, False),
        ActualMonth("2027-01", 8.5, {"EC2": 7.5, "S3": 1}, True),
    ]
    assert (asked[0]["TimePeriod"], asked[0]["Filter"]["Tags"]["Key"]) == (
        {"Start": "2026-12-01", "End": "2027-02-01"},
        "gpuyard:cluster",
    )


def test_actual_prints_each_month_by_service(aws, tmp_path, monkeypatch, capsys):
    group = {"Keys": ["Amazon FSx"], "Metrics": {"UnblendedCost": {"Amount": "1234.5"}}}
    month = {"TimePeriod": {"Start": "2027-01-01"}, "Estimated": True, "Groups": [group]}
    answer_with(aws.client("ce"), "GetCostAndUsage", {"ResultsByTime": [month]})
    monkeypatch.setattr(costing, "connect", lambda region: aws)
    costing.cost(write_profile(tmp_path), actual=True)
    assert capsys.readouterr().out.startswith("2027-01 (not yet final): $1,234.50\n  Amazon FSx  $1,234.50\n")
