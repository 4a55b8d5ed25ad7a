"""Preflight's checks of what a profile names but does not create: the subnet and reservations."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws, error_code
from gpuyard.aws.reservations import Reservation
from gpuyard.aws.routes import default_route
from gpuyard.operations.preflight.result import Check
from gpuyard.operations.preflight.scope import DeployScope
from gpuyard.profile import Pool, Profile
from gpuyard.teardown.decide import block_stop_time
from gpuyard.util.clock import Clock, time_text
from gpuyard.util.durations import DAY
from gpuyard.util.names import CLUSTER_TAG
from gpuyard.util.wording import count, listing

# What a node must reach to boot and be heard.
_NEEDED_ENDPOINTS = ("s3", "dynamodb", "logs", "ssm")
_USABLE = ("active", "scheduled", "pending", "payment-pending", "assessing", "delayed")
# Until a reservation begins its count is zero, and this tag has its size.
_BOOKED_SIZE_TAG = "aws:ec2capacityreservation:incrementalRequestedQuantity"
# The keys of a pool that must agree with its reservation.
_RESERVED_KEYS = {"reservation_id", "purchase", "instance_type", "placement_group", "nodes", "ami"}


def subnet_routes(aws: Aws, profile: Profile) -> Iterator[Check]:
    vpc, subnet = profile.network.vpc_id, profile.network.subnet_id
    if vpc is None:
        return
    if (route := default_route(aws, vpc, subnet)) is None:
        yield Check(
            "subnet", "unknown", f"the routes of {subnet} cannot be seen", "Ask the VPC's owner for its way out."
        )
        return
    public = route == "public"
    if route == "private":
        yield Check("subnet", "passed", f"{subnet} has a private route out")
        return
    endpoints = aws.ec2.get_paginator("describe_vpc_endpoints").paginate(Filters=[{"Name": "vpc-id", "Values": [vpc]}])
    present = {name.rpartition(".")[2] for name in endpoints.search("VpcEndpoints[].ServiceName")}
    if missing := [service for service in _NEEDED_ENDPOINTS if service not in present]:
        problem = (
            "is public, and a node with several network cards gets no public address"
            if public
            else "has no default route"
        )
        fix = f"Use a private subnet with a NAT gateway, or add endpoints for {listing(missing, 'and')}."
        # Without a default route, the endpoints may be in a shared VPC that other routes lead to.
        yield Check("subnet", "failed" if public else "warning", f"{subnet} {problem}", fix)
    else:
        yield Check("subnet", "passed", f"{subnet} reaches AWS through endpoints")


def free_addresses(aws: Aws, profile: Profile, starting_pools: Collection[str]) -> Iterator[Check]:
    """In the user's own subnet. In a new one the profile's rules have seen to it."""
    if (subnet := profile.network.subnet_id) is None:
        return
    for found in aws.ec2.describe_subnets(Filters=[{"Name": "subnet-id", "Values": [subnet]}])["Subnets"]:
        ours = aws.ec2.get_paginator("describe_network_interfaces").paginate(
            Filters=[
                {"Name": "subnet-id", "Values": [subnet]},
                {"Name": f"tag:{CLUSTER_TAG}", "Values": [profile.name]},
            ]
        )
        # What the cluster's running nodes hold is there for them.
        free = found["AvailableIpAddressCount"] + len(list(ours.search("NetworkInterfaces[].PrivateIpAddress")))
        detail = f"{subnet} has {free} free addresses, and the cluster needs up to {profile.addresses_needed}"
        if free >= profile.addresses_needed:
            yield Check("addresses", "passed", detail)
        else:
            cannot_start = free < sum(pool.nodes for pool in profile.compute if pool.name in starting_pools)
            yield Check(
                "addresses", "failed" if cannot_start else "warning", detail, "Use a larger subnet, or free some."
            )


def reservations(aws: Aws, scope: DeployScope) -> Iterator[Check]:
    profile, now = scope.profile, Clock.from_environment().now()
    for pool in (pool for pool in profile.compute if pool.reservation_id):
        needed = scope.starts_or_edits(pool, {"reservation_id"})
        try:
            answer = aws.ec2.describe_capacity_reservations(CapacityReservationIds=[str(pool.reservation_id)])
            found = next(iter(answer["CapacityReservations"]), None)
        except ClientError as error:
            if not error_code(error).startswith("InvalidCapacityReservationId"):
                raise
            found = None
        if found is None:
            yield _ended(pool, f"does not exist in {profile.region}, or has ended and is no longer listed", needed)
        elif found["State"] not in _USABLE:
            yield _ended(pool, f"is {found['State']}", needed)
        elif "EndDate" in found and found["EndDate"].timestamp() <= now:
            yield _ended(pool, f"ended on {time_text(found['EndDate'].timestamp())}", needed)
        elif problem := _reservation_problem(aws, profile, pool, found):
            check = Check("reservation", "failed", f"{pool.reservation_id} {problem}", f"Correct the pool {pool.name}.")
            yield check.blocking_only_if(scope.starts_or_edits(pool, _RESERVED_KEYS) or scope.moves_network)
        else:
            yield _reservation_dates(profile, pool, found, now).blocking_only_if(needed)
            sharing = [each for each in profile.compute if each.reservation_id == pool.reservation_id]
            if pool is sharing[-1]:
                yield from _reservation_doubts(aws, profile, sharing, found)


def _ended(pool: Pool, state: str, needed: bool) -> Check:
    detail = f"{pool.reservation_id} {state}, so the pool {pool.name} cannot launch nodes"
    fix = "Give the pool another `reservation_id`, or remove that key and `purchase`, or remove the pool."
    if needed:
        return Check("reservation", "failed", detail, fix)
    # AWS does not document whether Auto Scaling refuses such a template, so this is no reason to refuse the deploy.
    risk = "Until then, AWS may refuse a deploy that creates or changes the pool's launch template."
    return Check("reservation", "warning", detail, f"{fix} {risk}")


def _reservation_doubts(aws: Aws, profile: Profile, sharing: list[Pool], found: Mapping[str, Any]) -> Iterator[Check]:
    name, needed = sharing[0].reservation_id, sum(each.nodes for each in sharing)
    if found.get("Interruptible"):
        detail = f"{name} is interruptible, and gpuyard does not set the market type that EC2 has for those"
        yield Check("reservation", "warning", detail, "If its nodes do not launch, use an ordinary reservation.")
    if (free := _free_for_us(aws, profile, sharing[0], found, needed)) is None:
        detail = f"EC2 does not tell the size of {name} yet"
        yield Check("reservation", "unknown", detail, f"Make sure that it was booked for {count(needed, 'node')}.")
    elif free < needed:
        # Only a warning, since pools and other users may take turns.
        users = listing([each.name for each in sharing], "and")
        detail = f"{name} has room now for {free} of the {needed} nodes of {users}"
        yield Check("reservation", "warning", detail, "Stop other instances in it, or ask for fewer nodes.")


def _size(found: Mapping[str, Any]) -> int | None:
    booked = next((tag["Value"] for tag in found.get("Tags", []) if tag["Key"] == _BOOKED_SIZE_TAG), "")
    if found["State"] != "active" and booked.isdecimal():
        return int(booked)
    total: int = found.get("TotalInstanceCount", 0)
    return total if total or found["State"] == "active" else None


def _free_for_us(aws: Aws, profile: Profile, pool: Pool, found: Mapping[str, Any], needed: int) -> int | None:
    if found["State"] != "active" or "AvailableInstanceCount" not in found:
        return _size(found)
    free: int = found["AvailableInstanceCount"]
    if free >= needed:
        return free
    ours = aws.ec2.get_paginator("describe_instances").paginate(
        Filters=[
            {"Name": f"tag:{CLUSTER_TAG}", "Values": [profile.name]},
            {"Name": "instance-state-name", "Values": ["pending", "running", "shutting-down"]},
        ]
    )
    return free + list(ours.search("Reservations[].Instances[].CapacityReservationId")).count(pool.reservation_id)


def _reservation_dates(profile: Profile, pool: Pool, found: Mapping[str, Any], now: float) -> Check:
    starts_at, ends_at = (found[key].timestamp() if key in found else None for key in ("StartDate", "EndDate"))
    span = f" from {time_text(starts_at)}" if starts_at and starts_at > now else ""
    detail = f"{pool.reservation_id} fits the pool {pool.name}{span}{f' until {time_text(ends_at)}' if ends_at else ''}"
    is_block = pool.purchase == "capacity-block"
    if (
        ends_at
        and is_block
        and now >= block_stop_time(Reservation("", 0, ends_at), profile.teardown.policy(profile.name))
    ):
        return Check("reservation", "failed", f"{detail}, which is too soon to start it", "Use the next block's id.")
    if found["State"] in ("assessing", "delayed"):
        return Check(
            "reservation", "warning", f"{detail}, but is {found['State']}", "Set `start: false` until it is active."
        )
    if span and not is_block:
        return Check("reservation", "warning", detail, "Its nodes cannot launch before then; set `start: false`.")
    if ends_at and ends_at - now < DAY:
        return Check("reservation", "warning", f"{detail}, in less than a day", "Extend it if the run needs longer.")
    return Check("reservation", "passed", detail)


def _reservation_problem(aws: Aws, profile: Profile, pool: Pool, found: Mapping[str, Any]) -> str | None:
    zone = profile.network.zone
    if profile.network.subnet_id:
        subnets = aws.ec2.describe_subnets(Filters=[{"Name": "subnet-id", "Values": [profile.network.subnet_id]}])[
            "Subnets"
        ]
        zone = subnets[0]["AvailabilityZoneId"] if subnets else None
    purchase = "capacity-block" if found.get("ReservationType") == "capacity-block" else "reservation"
    group = found.get("PlacementGroupArn", "").rpartition("/")[2] or None
    place = found.get("AvailabilityZoneId") or found.get("AvailabilityZone")
    size = _size(found)
    platform, tenancy = found.get("InstancePlatform", "Linux/UNIX"), found.get("Tenancy", "default")
    problems = {
        f"is for {found['InstanceType']}": found["InstanceType"] != pool.instance_type,
        f"needs purchase: {purchase}": purchase != pool.purchase,
        f"is in {place}, not in {zone}": zone
        not in (None, found.get("AvailabilityZoneId"), found.get("AvailabilityZone")),
        f"has room for {size} nodes": size is not None and size < pool.nodes,
        # An image of the user's own may be of another platform, such as Red Hat's.
        f"is for {platform}, and the image for Linux/UNIX": platform != "Linux/UNIX" and not pool.image.ami_id,
        f"is for {tenancy} instances, which gpuyard does not launch": tenancy != "default",
        f"needs placement_group: {group}": group not in (None, pool.placement_group),
    }
    return next((problem for problem, applies in problems.items() if applies), None)
