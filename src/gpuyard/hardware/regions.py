"""The names of regions and zones. They are checked by pattern, so that a region newer than the catalog still works."""

from __future__ import annotations

import re

_DIRECTIONS = {
    "north": "n",
    "south": "s",
    "east": "e",
    "west": "w",
    "central": "c",
    "northeast": "ne",
    "northwest": "nw",
    "southeast": "se",
    "southwest": "sw",
}
REGION_PATTERN = rf"(us-gov|us|eu|ap|sa|ca|me|af|il|mx)-({'|'.join(_DIRECTIONS)})-([1-9][0-9]?)"
ZONE_ID_PATTERN = r"[a-z]{3,4}[0-9]{1,2}-az[1-9][0-9]?"


def zone_id_prefix(region: str) -> str:
    """Returns the prefix of a region's zone ids, such as `use1-az` for us-east-1."""
    match = re.fullmatch(REGION_PATTERN, region)
    if match is None:
        raise ValueError(f"{region!r} is not a region")
    area, direction, number = match.groups()
    return f"{area.replace('-gov', 'g')}{_DIRECTIONS[direction]}{number}-az"


def is_zone_id(zone: str) -> bool:
    return re.fullmatch(ZONE_ID_PATTERN, zone) is not None


def is_zone_of(zone: str, region: str) -> bool:
    """Returns whether a zone's id or name has the form of one in this region."""
    if is_zone_id(zone):
        return zone.startswith(zone_id_prefix(region))
    return re.fullmatch(f"{region}[a-z]", zone) is not None


# CloudFormation's schemas have AWS::Budgets::Budget in these regions. Elsewhere the resource would fail the stack.
BUDGET_REGIONS = (
    "ap-northeast-1",
    "ap-northeast-2",
    "ap-south-1",
    "ap-southeast-1",
    "ap-southeast-2",
    "ca-central-1",
    "eu-central-1",
    "eu-west-1",
    "eu-west-2",
    "eu-west-3",
    "me-south-1",
    "sa-east-1",
    "us-east-1",
    "us-east-2",
    "us-west-1",
    "us-west-2",
)
