"""Runs each Auto Scaling instance's user data on a stand-in machine, and serves its metadata."""

from __future__ import annotations

import base64
import contextlib
import json
import shutil
import threading
import time
from pathlib import Path

from werkzeug import Request, Response

from gpuyard.hardware.catalog import catalog
from gpuyard.sandbox.machine import Machine
from gpuyard.sandbox.world import Json, World, note
from gpuyard.util.clock import iso_time

_TOKEN = "sandbox-token"
_SPOT_NOTICE_SECONDS = 120


class Nodes:
    def __init__(self, world: World) -> None:
        self._world = world
        self._machines: dict[str, Machine] = {}
        self._lock = threading.Lock()
        self._told_of_limit = False
        self.regions: set[str] = set()
        world.repeat(0.4, self.follow_groups)

    def follow_groups(self) -> None:
        with self._lock:
            if self._world.stopping.is_set() or not self._world.settings.max_nodes:
                return
            wanted: dict[str, tuple[str, Json]] = {}
            for region in list(self.regions):
                pages = self._world.client("autoscaling", region).get_paginator("describe_auto_scaling_groups")
                for group in pages.paginate().search("AutoScalingGroups[]"):
                    template = _template_of(group)
                    wanted |= {instance["InstanceId"]: (region, template) for instance in group["Instances"]}
            for instance_id in set(self._machines) - set(wanted):
                self._terminate(instance_id)
            for instance_id, machine in self._machines.items():
                if time.time() >= (_spot_deadline(machine.root) or float("inf")):
                    self._world.client("autoscaling", wanted[instance_id][0]).terminate_instance_in_auto_scaling_group(
                        InstanceId=instance_id, ShouldDecrementDesiredCapacity=False
                    )
            for instance_id in sorted(set(wanted) - set(self._machines)):
                if self._world.is_held("boot"):
                    break
                if len(self._machines) < self._world.settings.max_nodes:
                    self._launch(instance_id, *wanted[instance_id])
                elif not self._told_of_limit:
                    self._told_of_limit = True
                    note(f"only {len(self._machines)} nodes boot, and the rest stay launching; see --max-nodes")

    def _launch(self, instance_id: str, region: str, template: Json) -> None:
        data = self._world.client("ec2", region).describe_launch_template_versions(
            LaunchTemplateId=template["LaunchTemplateId"], Versions=[template["Version"]]
        )["LaunchTemplateVersions"][0]["LaunchTemplateData"]
        machine = self._machines[instance_id] = Machine(self._world.folder / "nodes" / instance_id)
        user_data = base64.b64decode(data.get("UserData", ""))
        # Anyone else's user data would run on this computer as it stands.
        if b"${GPUYARD_ROOT:-}" not in user_data:
            return
        hardware = catalog().types[data["InstanceType"]]
        machine.build(
            gpu=hardware.gpu,
            gpus=hardware.gpus,
            efa_devices=sum(each["InterfaceType"].startswith("efa") for each in data["NetworkInterfaces"]),
            file_systems=self._world.folder / "lustre",
            run_setup=self._world.settings.run_setup,
        )
        profile = self._world.client("iam", region).get_instance_profile(
            InstanceProfileName=data["IamInstanceProfile"]["Arn"].rpartition("/")[2]
        )
        environment = self._world.guest_environment(region, profile["InstanceProfile"]["Roles"][0]["RoleName"])
        machine.start(user_data, environment, f"{self._world.endpoint}/_sandbox/metadata/{instance_id}")

    def _terminate(self, instance_id: str) -> None:
        machine = self._machines.pop(instance_id)
        machine.switch_off()
        shutil.rmtree(machine.root, ignore_errors=True)

    def stop(self) -> None:
        with self._lock:
            for instance_id in list(self._machines):
                self._terminate(instance_id)


def _template_of(group: Json) -> Json:
    mixed = group.get("MixedInstancesPolicy", {}).get("LaunchTemplate", {}).get("LaunchTemplateSpecification", {})
    return dict(group.get("LaunchTemplate") or mixed)


def _spot_deadline(root: Path) -> float | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        notice = root / "sandbox/spot-notice"
        return notice.stat().st_mtime + float(notice.read_text().strip() or _SPOT_NOTICE_SECONDS)
    return None


def serve_metadata(world: World, instance_id: str, path: str, request: Request) -> Response:
    """Version 2 only, as the launch template demands."""
    if path == "latest/api/token" and request.method == "PUT":
        return Response(_TOKEN) if "X-aws-ec2-metadata-token-ttl-seconds" in request.headers else Response(status=400)
    if request.headers.get("X-aws-ec2-metadata-token") != _TOKEN:
        return Response(status=401)
    answers = {"instance-id": instance_id, "local-ipv4": "127.0.0.1"}
    if deadline := _spot_deadline(world.folder / "nodes" / instance_id):
        answers["spot/instance-action"] = json.dumps({"action": "terminate", "time": iso_time(deadline)})
    answer = answers.get(path.removeprefix("latest/meta-data/"))
    return Response(answer) if answer else Response(status=404)
