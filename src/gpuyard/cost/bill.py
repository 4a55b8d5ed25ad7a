"""A profile's itemised bill. `cost` prints it, `deploy` shows it, and the cap counts by it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from gpuyard.cost.assumptions import Assumptions
from gpuyard.hardware.lustre import DEPLOYMENT_TYPES
from gpuyard.hardware.prices import Lookup, Price, price
from gpuyard.hardware.purchase import PREPAID
from gpuyard.hardware.unit_prices import HOURS_A_MONTH, lustre_item
from gpuyard.profile.prices import node_costs, sagemaker_price
from gpuyard.state.records import HEARTBEAT_SECONDS
from gpuyard.teardown.limits import MEMORY_MIB
from gpuyard.teardown.policy import Policy
from gpuyard.util.names import GPU_METRICS, INTERFACE_ENDPOINTS

if TYPE_CHECKING:
    from gpuyard.profile import Profile

State = Literal["running", "parked", "released", "sagemaker"]
Category = Literal["nodes", "disks", "lustre", "s3", "network", "transfer", "monitoring"]

_ALWAYS: tuple[State, ...] = ("running", "parked", "released", "sagemaker")
_UNTIL_RELEASED: tuple[State, ...] = ("running", "parked", "sagemaker")
_AT_WORK: tuple[State, ...] = ("running", "sagemaker")
_ALARMS = 2
_PASS_SECONDS = 1
# An hour's requests to the state table, in units: those of the passes, and those of a node that runs a job.
_PASS_WRITES, _PASS_READS = 60 * 5, 60 * 5
_NODE_WRITES, _NODE_READS = 3600 // HEARTBEAT_SECONDS + 900, 3600 // HEARTBEAT_SECONDS + 3600

# Every type of resource that the stacks can hold is in one of these two.
PRICED: dict[str, Category] = {
    "AWS::AutoScaling::AutoScalingGroup": "nodes",
    "AWS::EC2::LaunchTemplate": "disks",
    "AWS::FSx::FileSystem": "lustre",
    "AWS::S3::Bucket": "s3",
    **dict.fromkeys(("AWS::EC2::NatGateway", "AWS::EC2::EIP", "AWS::EC2::VPCEndpoint"), "network"),
    **dict.fromkeys(("AWS::CloudWatch::Alarm", "AWS::CloudWatch::Dashboard", "AWS::Logs::LogGroup"), "monitoring"),
    **dict.fromkeys(("AWS::DynamoDB::Table", "AWS::Lambda::Function"), "monitoring"),
}
FREE = (
    *(f"AWS::EC2::{name}" for name in ("VPC", "Subnet", "Route", "RouteTable", "SubnetRouteTableAssociation")),
    *(f"AWS::EC2::{name}" for name in ("InternetGateway", "VPCGatewayAttachment", "PlacementGroup")),
    *(f"AWS::EC2::SecurityGroup{name}" for name in ("", "Ingress", "Egress")),
    *(f"AWS::IAM::{name}" for name in ("Role", "Policy", "InstanceProfile")),
    *("AWS::Lambda::Permission", "AWS::Lambda::EventInvokeConfig"),
    *(f"Custom::Gpuyard{name}" for name in ("Pool", "LustreGuard", "TableProtection")),
    *("AWS::S3::BucketPolicy", "AWS::FSx::DataRepositoryAssociation"),
    # A standard parameter, a schedule, a budget without actions, and fewer emails than SNS sends for nothing.
    *("AWS::SSM::Parameter", "AWS::Events::Rule", "AWS::Budgets::Budget"),
    *("AWS::SNS::Topic", "AWS::SNS::TopicPolicy", "AWS::SNS::Subscription"),
)


@dataclass(frozen=True)
class Item:
    category: Category
    what: str
    quantity: float
    # Of the price. What is priced by the month is counted at 730 hours to it, and the quantity is then a stock.
    unit: str
    price: Price | None
    states: tuple[State, ...]
    pool: str | None = None
    per_node: bool = False

    @property
    def hourly_usd(self) -> float | None:
        if self.price is None:
            return None if self.quantity else 0
        return self.price.usd * self.quantity / (HOURS_A_MONTH if self.unit.endswith("month") else 1)

    @property
    def is_lower_bound(self) -> bool:
        return self.hourly_usd is None or (self.price is not None and self.price.is_lower_bound)


@dataclass(frozen=True)
class Bill:
    items: list[Item]
    states: tuple[State, ...]

    def hourly_usd(self, state: State) -> float:
        return sum(item.hourly_usd or 0 for item in self.items if state in item.states)

    def is_lower_bound(self, state: State) -> bool:
        return any(item.is_lower_bound for item in self.items if state in item.states)


def bill_of(profile: Profile, assumed: Assumptions | None = None, lookup: Lookup = price) -> Bill:
    parts = _Parts(profile, assumed or Assumptions(), lookup)
    items = [*parts.nodes(), *parts.storage(), *parts.network(), *parts.monitoring()]
    # Beside pools, a SageMaker job is a state of its own: the pools parked, and the job running.
    return Bill(items, _ALWAYS if profile.compute and profile.sagemaker else _ALWAYS[:3])


@dataclass(frozen=True)
class _Parts:
    profile: Profile
    assumed: Assumptions
    lookup: Lookup

    def _price(self, service: str, item: str) -> Price | None:
        return self.lookup(service, item, self.profile.region, "on_demand")

    def nodes(self) -> Iterator[Item]:
        for cost in node_costs(self.profile, self.lookup):
            how = "spot, at a typical price" if cost.is_typical_spot else cost.purchase
            what = f"{cost.pool}: {cost.nodes} x {cost.instance_type}, {how}"
            # What is paid in advance is paid whether or not it runs.
            states = _ALWAYS if cost.purchase in PREPAID else _ALWAYS[:1]
            yield Item("nodes", what, cost.nodes, "instance-hour", cost.each, states, cost.pool)
        if training := self.profile.sagemaker:
            each = sagemaker_price(training, self.profile.region, self.lookup)
            how = {"spot": "spot, before its saving"}.get(training.purchase, training.purchase)
            states = _ALWAYS if training.prepaid else ("sagemaker",) if self.profile.compute else _AT_WORK
            yield Item(
                "nodes",
                f"SageMaker: {training.nodes} x {training.instance_type}, {how}",
                training.nodes,
                "instance-hour",
                each,
                states,
            )

    def storage(self) -> Iterator[Item]:
        for pool in self.profile.compute:
            what, size = (
                f"{pool.name}: {pool.nodes} x {pool.root_volume_gib} GiB gp3",
                pool.nodes * pool.root_volume_gib,
            )
            yield Item("disks", what, size, "GB-month", self._price("ebs", "gp3"), ("running",), pool.name, True)
        if lustre := self.profile.storage.lustre:
            each = self._price("fsx_lustre", lustre_item(DEPLOYMENT_TYPES[lustre.type], lustre.tier))
            what = f"{lustre.capacity_gib:,} GiB {lustre.type}" + (
                f", {lustre.tier} MB/s per TiB" if lustre.tier else ""
            )
            yield Item("lustre", what, lustre.capacity_gib, "GB-month", each, _UNTIL_RELEASED)
        yield Item(
            "s3",
            f"{self.assumed.s3_gb:,.10g} GB kept",
            self.assumed.s3_gb,
            "GB-month",
            self._price("s3", "standard"),
            _ALWAYS,
        )

    def _by_the_day(self, category: Category, what: str, gb_per_day: float, each: Price | None) -> Item:
        return Item(category, f"{what}, {gb_per_day:,.10g} GB a day", gb_per_day / 24, "GB", each, _AT_WORK)

    def network(self) -> Iterator[Item]:
        network, assumed = self.profile.network, self.assumed
        if self.profile.has_network and network.vpc_id is None:
            item = "nat-gateway" if network.egress == "nat" else "interface-endpoint"
            if network.egress == "nat":
                yield Item("network", "NAT gateway", 1, "hour", self._price("vpc", item), _ALWAYS)
                yield Item("network", "its public address", 1, "hour", self._price("vpc", "public-ipv4"), _ALWAYS)
            else:
                number = len(INTERFACE_ENDPOINTS)
                yield Item(
                    "network", f"{number} interface endpoints", number, "hour", self._price("vpc", item), _ALWAYS
                )
            yield self._by_the_day("network", "processed", assumed.nat_gb_per_day, self._price("vpc", f"{item}-data"))
        out, across = (self._price("transfer", item) for item in ("internet-out-first-10TB", "other-region"))
        yield self._by_the_day("transfer", "to the internet", assumed.internet_gb_per_day, out)
        yield self._by_the_day("transfer", "between regions", assumed.other_region_gb_per_day, across)

    def monitoring(self) -> Iterator[Item]:
        metric, pools = self._price("cloudwatch", "metric"), self.profile.compute
        for pool in pools:
            own = Item(
                "monitoring",
                f"{pool.name}: its metrics",
                len(GPU_METRICS),
                "metric-month",
                metric,
                ("running",),
                pool.name,
            )
            yield own
            yield replace(
                own, what=f"{pool.name}: its nodes' metrics", quantity=own.quantity * pool.nodes, per_node=True
            )
            each = self._table_hour(_NODE_WRITES, _NODE_READS)
            yield Item(
                "monitoring",
                f"{pool.name}: its nodes' heartbeats",
                pool.nodes,
                "node-hour",
                each,
                ("running",),
                pool.name,
                True,
            )
        if pools:
            yield Item("monitoring", "dashboard", 1, "month", self._price("cloudwatch", "dashboard"), _UNTIL_RELEASED)
        yield Item("monitoring", "alarms", _ALARMS, "alarm-month", self._price("cloudwatch", "alarm"), _ALWAYS)
        gb_seconds = 60 * _PASS_SECONDS * MEMORY_MIB / 1024
        yield Item(
            "monitoring", "teardown function", gb_seconds, "GB-second", self._price("lambda", "duration"), _ALWAYS
        )
        yield Item("monitoring", "state table", 1, "hour", self._table_hour(_PASS_WRITES, _PASS_READS), _ALWAYS)
        yield self._by_the_day("monitoring", "logs", self.assumed.log_gb_per_day, self._price("cloudwatch", "logs"))

    def _table_hour(self, writes: int, reads: int) -> Price | None:
        write, read = self._price("dynamodb", "write"), self._price("dynamodb", "read")
        return Price(write.usd * writes + read.usd * reads, write.as_of) if write and read else None


def teardown_policy(profile: Profile) -> Policy:
    """With the rates of all that a pass cannot price itself. Nodes, Lustre and SageMaker have theirs on record."""
    items = [item for item in bill_of(profile).items if item.category not in ("nodes", "lustre")]

    def total(chosen: Iterator[Item]) -> float:
        return round(sum(item.hourly_usd or 0 for item in chosen), 9)

    return replace(
        profile.teardown.policy(profile.name),
        base_hourly_usd=total(item for item in items if item.states == _ALWAYS),
        compute_hourly_usd=total(item for item in items if item.states == _UNTIL_RELEASED),
        pool_hourly_usd={
            p.name: total(i for i in items if i.pool == p.name and not i.per_node) for p in profile.compute
        },
        node_hourly_usd={
            p.name: total(i for i in items if i.pool == p.name and i.per_node) / p.nodes for p in profile.compute
        },
    )
