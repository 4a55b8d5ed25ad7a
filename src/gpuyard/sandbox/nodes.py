"""Runs each Auto Scaling instance's user data on an emulated machine, and serves its instance metadata."""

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
from gpuyard.sandbox.context import Json, SandboxContext, print_notice
from gpuyard.sandbox.logins import Logins
from gpuyard.sandbox.machine import Machine
from gpuyard.util.clock import iso_time

_TOKEN = "sandbox-token"
_SPOT_NOTICE_SECONDS = 120


class Nodes:
    """The emulated machines of all Auto Scaling instances in `regions`."""

    def __init__(self, context: SandboxContext) -> None:
        self._context = context
        self._machines: dict[str, Machine] = {}
        self._logins: dict[str, Logins] = {}
        self._lock = threading.Lock()
        self._limit_reported = False
        self.regions: set[str] = set()
        context.repeat(0.4, self.sync_with_groups)

    def sync_with_groups(self) -> None:
        """Starts and stops machines to match the groups' instances, and carries out Spot interruptions that are due."""
        with self._lock:
            if self._context.stopping.is_set() or not self._context.settings.max_nodes:
                return
            wanted: dict[str, tuple[str, Json]] = {}
            for region in list(self.regions):
                pages = self._context.client("autoscaling", region).get_paginator("describe_auto_scaling_groups")
                for group in pages.paginate().search("AutoScalingGroups[]"):
                    template = _template_of(group)
                    wanted |= {instance["InstanceId"]: (region, template) for instance in group["Instances"]}
            for instance_id in set(self._machines) - set(wanted):
                self._terminate(instance_id)
            for instance_id, machine in self._machines.items():
                if time.time() >= (_spot_deadline(machine.root) or float("inf")):
                    self._context.client(
                        "autoscaling", wanted[instance_id][0]
                    ).terminate_instance_in_auto_scaling_group(
                        InstanceId=instance_id, ShouldDecrementDesiredCapacity=False
                    )
            for instance_id in sorted(set(wanted) - set(self._machines)):
                if self._context.is_held("boot"):
                    break
                if len(self._machines) < self._context.settings.max_nodes:
                    self._launch(instance_id, *wanted[instance_id])
                elif not self._limit_reported:
                    self._limit_reported = True
                    print_notice(f"only {len(self._machines)} nodes boot, and the rest stay launching; see --max-nodes")

    def _launch(self, instance_id: str, region: str, template: Json) -> None:
        data = self._context.client("ec2", region).describe_launch_template_versions(
            LaunchTemplateId=template["LaunchTemplateId"], Versions=[template["Version"]]
        )["LaunchTemplateVersions"][0]["LaunchTemplateData"]
        machine = self._machines[instance_id] = Machine(self._context.folder / "nodes" / instance_id)
        user_data = base64.b64decode(data.get("UserData", ""))
        # Only gpuyard's user data stays inside the node's folder. Any other would change this computer.
        if b"${GPUYARD_ROOT:-}" not in user_data:
            return
        hardware = catalog().types[data["InstanceType"]]
        machine.build(
            gpu=hardware.gpu,
            gpus=hardware.gpus,
            efa_devices=sum(each["InterfaceType"].startswith("efa") for each in data["NetworkInterfaces"]),
            file_systems=self._context.folder / "lustre",
            run_setup=self._context.settings.run_setup,
        )
        (machine.controls / "memory").write_text(str(hardware.gpu_memory_mib * 3 // 4))
        profile = self._context.client("iam", region).get_instance_profile(
            InstanceProfileName=data["IamInstanceProfile"]["Arn"].rpartition("/")[2]
        )
        environment = self._context.guest_environment(region, profile["InstanceProfile"]["Roles"][0]["RoleName"])
        machine.start(user_data, environment, f"{self._context.endpoint}/_sandbox/metadata/{instance_id}")

    def logins(self, instance_id: str) -> Logins | None:
        """Returns the ways into an instance, or None if it is not running on a machine."""
        with self._lock:
            machine = self._machines.get(instance_id)
            if machine and machine.environment and instance_id not in self._logins:
                self._logins[instance_id] = Logins(machine)
            return self._logins.get(instance_id)

    def _terminate(self, instance_id: str) -> None:
        if logins := self._logins.pop(instance_id, None):
            logins.close()
        machine = self._machines.pop(instance_id)
        machine.switch_off()
        shutil.rmtree(machine.root, ignore_errors=True)

    def stop(self) -> None:
        with self._lock:
            for instance_id in list(self._machines):
                self._terminate(instance_id)


def _template_of(group: Json) -> Json:
    """Returns the launch template specification of an Auto Scaling group."""
    mixed = group.get("MixedInstancesPolicy", {}).get("LaunchTemplate", {}).get("LaunchTemplateSpecification", {})
    return dict(group.get("LaunchTemplate") or mixed)


def _spot_deadline(root: Path) -> float | None:
    """Returns the system time at which a node with a Spot interruption notice is terminated, or None."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        notice = root / "sandbox/spot-notice"
        return notice.stat().st_mtime + float(notice.read_text().strip() or _SPOT_NOTICE_SECONDS)
    return None


def serve_metadata(context: SandboxContext, instance_id: str, path: str, request: Request) -> Response:
    """Responds to a request for instance metadata. It accepts only IMDSv2, as the launch template requires."""
    if path == "latest/api/token" and request.method == "PUT":
        return Response(_TOKEN) if "X-aws-ec2-metadata-token-ttl-seconds" in request.headers else Response(status=400)
    if request.headers.get("X-aws-ec2-metadata-token") != _TOKEN:
        return Response(status=401)
    values = {"instance-id": instance_id, "local-ipv4": "127.0.0.1"}
    if deadline := _spot_deadline(context.folder / "nodes" / instance_id):
        values["spot/instance-action"] = json.dumps({"action": "terminate", "time": iso_time(deadline)})
    value = values.get(path.removeprefix("latest/meta-data/"))
    return Response(value) if value else Response(status=404)
