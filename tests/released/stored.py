"""Makes the golden files of all that a cluster stores. The functions run under the release; see generate.py."""

import dataclasses
import itertools
import json
import tempfile
import types
import typing
from pathlib import Path

from gpuyard.node.config import LustreMount, NodeConfig
from gpuyard.profile import Profile
from gpuyard.profile.stored import METADATA_KEY, encode_sections
from gpuyard.teardown.policy import Policy
from tests.released.modules import codec, table
from tests.released.type_schemas import default_of, describe, field_types, record_kinds

# JSON that is stored outside the table: in the teardown Lambda's environment, in SSM and in the nodes' user data.
DOCUMENTS = {"policy": Policy, "lustre-mount": LustreMount, "node-config": NodeConfig}
EXPIRES_AT = 2_000_000_000
SETUP_SCRIPT = b"#!/bin/sh\necho caf\xc3\xa9\n"

# Every key that a profile has. Some exclude each other, which only the rules check, and reading does not apply them.
FULL_PROFILE = {
    "name": "golden",
    "region": "us-east-1",
    "account": "123456789012",
    "tags": {"team": "vision"},
    "network": {
        "zone": "use1-az6",
        "cidr": "10.8.0.0/16",
        "egress": "endpoints",
        "vpc_id": "vpc-0123456789abcdef0",
        "subnet_id": "subnet-0123456789abcdef0",
    },
    "compute": [
        {
            "name": "train",
            "instance_type": "p5.48xlarge",
            "nodes": 4,
            "purchase": "spot",
            "on_demand_nodes": 1,
            "reservation_id": "cr-0123456789abcdef0",
            "placement_group": "ours",
            "ami": "base-ubuntu-22.04",
            "root_device": "/dev/xvda",
            "root_volume_gib": 321,
            "setup": "setup.sh",
            "efa": False,
            "start": False,
            "policies": ["arn:aws:iam::123456789012:policy/nodes"],
            "security_groups": ["sg-0123456789abcdef0"],
            "usd_per_node_hour": 12.5,
        }
    ],
    "sagemaker": {
        "instance_type": "ml.p4d.24xlarge",
        "nodes": 3,
        "purchase": "training-plan",
        "training_plan_arn": "arn:aws:sagemaker:us-east-1:123456789012:training-plan/ours",
        "image": "123456789012.dkr.ecr.us-east-1.amazonaws.com/train:1",
        "max_runtime": "2d",
        "max_wait": "3h",
        "warm_pool": "20m",
        "retries": 5,
        "policies": ["arn:aws:iam::123456789012:policy/jobs"],
        "usd_per_node_hour": 25.25,
    },
    "storage": {
        "lustre": {"capacity_gib": 4800, "type": "scratch", "throughput_per_tib": 1000, "efa": True},
        "checkpoints": {"bucket": "our-checkpoints", "prefix": "runs/golden", "keep_deleted_days": 30},
        "datasets": {"c4": {"uri": "s3://our-data/c4", "auto_import": False}},
    },
    "teardown": {
        "idle_after": "45m",
        "keep_warm": {"days": "mon-fri", "from": "08:00", "to": "18:30", "timezone": "Europe/Berlin"},
        "start_timeout": "50m",
        "release_after": "3d",
        "max_uptime": "2w",
        "monthly_cap_usd": 9000.5,
        "checkpoint_grace": "7m",
        "dry_run": True,
    },
    "alerts": {"email": ["alerts@example.com"]},
}


def item_of(record, **options):
    """The DynamoDB item that the state table writes for a record."""
    sent = []
    dynamodb = types.SimpleNamespace(put_item=lambda **request: sent.append(request["Item"]))
    table.StateTable(types.SimpleNamespace(dynamodb=dynamodb), "table").put(record, **options)
    return sent[0]


def filled(kind, numbers, name="", default=None):
    """A value in which no field has its default, and no two texts or numbers are equal."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return filled(arguments[0], numbers, name, default)
    if origin is typing.Literal:
        return next(value for value in reversed(arguments) if value != default)
    if origin is list:
        return [filled(arguments[0], numbers, name) for _ in range(2)]
    if origin is dict:
        return {f"key-{next(numbers)}": filled(arguments[1], numbers, name) for _ in range(2)}
    if dataclasses.is_dataclass(kind):
        hints, fields = field_types(kind), dataclasses.fields(kind)
        return kind(**{each.name: filled(hints[each.name], numbers, each.name, default_of(each)) for each in fields})
    number = next(numbers)
    return {str: f"{name}-{number}", int: number, float: number + 0.5, bool: default is not True}[kind]


def records():
    examples = {key: filled(kind, itertools.count(101)) for key, kind in record_kinds().items()}
    return {key: item_of(record, expires_at=EXPIRES_AT) for key, record in examples.items()}


def documents():
    return {name: codec.encode(filled(kind, itertools.count(101))) for name, kind in DOCUMENTS.items()}


def stored_types():
    return {name: describe(kind) for name, kind in (record_kinds() | DOCUMENTS).items()}


def stored_profile():
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "setup.sh")).write_bytes(SETUP_SCRIPT)
        data = json.loads(json.dumps(FULL_PROFILE))
        data["compute"][0]["setup"] = script
        profile = Profile.model_validate(data)
        assert not list(_keys_with_defaults(profile)), list(_keys_with_defaults(profile))
        smallest = Profile.model_validate(
            {
                "name": "golden",
                "region": "us-east-1",
                "compute": {"instance_type": "g6.8xlarge", "nodes": 2},
                "sagemaker": {"instance_type": "ml.g6.8xlarge", "nodes": 1},
                "storage": {"lustre": {"capacity_gib": 1200}, "datasets": {"c4": "s3://our-data/c4"}},
                "teardown": {"keep_warm": {"from": "08:00", "to": "18:00", "timezone": "UTC"}},
            }
        )
        return {
            "metadata_key": METADATA_KEY,
            "full": {"stored": encode_sections(profile, scripts=True), "means": FULL_PROFILE},
            # Defaults are not stored, so a changed default would change the meaning of what is.
            "defaults": {"stored": encode_sections(smallest), "means": smallest.model_dump(mode="json")},
            "section": encode_sections(smallest, ["compute"]),
        }


def _keys_with_defaults(value):
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _keys_with_defaults(item)
    for name, field in getattr(type(value), "model_fields", {}).items():
        if getattr(value, name) == field.get_default(call_default_factory=True):
            yield name
        yield from _keys_with_defaults(getattr(value, name))
