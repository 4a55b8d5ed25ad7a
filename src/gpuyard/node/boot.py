"""Takes a node from switched on to ready for work, or finds out why it is not."""

from __future__ import annotations

import functools
import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from botocore.exceptions import BotoCoreError, ClientError

from gpuyard.aws.clients import Aws
from gpuyard.node import checks, lustre
from gpuyard.node.config import JOB_UID, JOB_USER, LOCAL_DISKS, LustreMount, NodeConfig, S3Object
from gpuyard.node.log import NodeLog
from gpuyard.node.setup import run_setup
from gpuyard.node.system import CommandError, NodeError, System
from gpuyard.util import codec
from gpuyard.util.clock import Clock
from gpuyard.util.names import LUSTRE_MOUNT_POINT

T = TypeVar("T")

SETUP_STEP = "running setup"
_SETUP_DONE = "/var/lib/gpuyard/setup-done"
# Exists once the steps before `setup` have passed since the last reboot, and holds their warnings.
_PREPARED = "/run/gpuyard/prepared.json"
# Drivers load, and a file system's DNS name spreads, while the node is already booting.
_ATTEMPTS = 6
_PAUSE_SECONDS = 10
# needrestart restarts services after an upgrade, and a new kernel may have no Lustre module.
_UPGRADE_TIMERS = ("apt-daily.timer", "apt-daily-upgrade.timer")
# For an apt-get in a shell or under sudo, which does not have the variable that `setup` gets.
_NEEDRESTART_FILE = "/etc/needrestart/conf.d/gpuyard.conf"
_NEEDRESTART_RULE = "$nrconf{override_rc}{qr(^gpuyard-)} = 0;\n"


def training_variables(config: NodeConfig) -> dict[str, str]:
    """All that helps. aws-ofi-nccl tunes the rest by instance type, and a value set here would override it."""
    variables = {"NCCL_SOCKET_IFNAME": "^docker,lo,veth"}
    if config.efa_devices:
        variables["FI_EFA_USE_HUGE_PAGE"] = "0"
    return variables


def node_variables(config: NodeConfig) -> dict[str, str]:
    about = {"GPUYARD_CLUSTER": config.cluster, "GPUYARD_POOL": config.pool, "AWS_DEFAULT_REGION": config.region}
    return about | training_variables(config)


@dataclass
class Boot:
    config: NodeConfig
    system: System
    aws: Aws
    clock: Clock
    log: NodeLog
    on_step: Callable[[str], None]
    warnings: list[str] = field(default_factory=list)

    def run(self) -> None:
        """Safe to repeat. Raises NodeError."""
        # An agent that restarts under `setup` must not check a node whose drivers the script may be changing.
        if self.system.path(_PREPARED).exists():
            self.warnings = json.loads(self.system.path(_PREPARED).read_text())
        else:
            self._prepare()
            self.system.write(_PREPARED, json.dumps(self.warnings))
        if self.config.setup and not self.system.path(_SETUP_DONE).exists():
            self._run_setup(self.config.setup)

    def _prepare(self) -> None:
        self.system.succeeds("systemctl", "disable", "--now", *_UPGRADE_TIMERS)
        self.system.write(_NEEDRESTART_FILE, _NEEDRESTART_RULE)
        self._stop_inode_initialization()
        self.on_step("checking the GPUs")
        self.log.write(self._patiently(lambda: checks.check_gpus(self.system, self.config.gpus)))
        if self.config.has_nvswitch:
            self._check_fabric_manager()
        if self.config.efa_devices:
            self.on_step("checking EFA")
            self.log.write(self._patiently(lambda: checks.check_efa(self.system, self.config.efa_devices)))
        self._add_job_user()
        # Or logind would delete a job's shared memory whenever a shell of its user ends.
        self.system.succeeds("loginctl", "enable-linger", str(JOB_UID))
        if self.config.lustre_parameter:
            self.on_step("mounting Lustre")
            self._mount_lustre(self.config.lustre_parameter)
        exports = (f"export {name}={shlex.quote(value)}\n" for name, value in node_variables(self.config).items())
        self.system.write("/etc/profile.d/gpuyard.sh", "".join(exports))

    def _warn(self, warning: str) -> None:
        self.warnings.append(warning)
        self.log.write(f"warning: {warning}")

    def _patiently(self, step: Callable[[], T]) -> T:
        for _ in range(_ATTEMPTS - 1):
            try:
                return step()
            except (NodeError, BotoCoreError, ClientError):
                self.clock.sleep(_PAUSE_SECONDS)
        return step()

    def _stop_inode_initialization(self) -> None:
        """ext4 zeroes a new file system's inode tables in the background, for an hour or more on a p5's local disks.

        It does the same on the root volume, which has just grown from the image's size to the pool's. That would count
        as work, and keep an idle pool up. The zeroes only help fsck to repair a damaged file system.
        """
        mounts = self.system.mounts()
        for point in (point for point in ("/", LOCAL_DISKS) if mounts.get(point) == "ext4"):
            try:
                self.system.run("mount", "-o", "remount,noinit_itable", self.system.path(point))
            except CommandError as error:
                self._warn(f"the node may look busy while ext4 initializes {point}: {error}")

    def _check_fabric_manager(self) -> None:
        try:
            self._patiently(functools.partial(self.system.run, "systemctl", "is-active", "nvidia-fabricmanager"))
        except CommandError:
            # Not a failure, since an image may run it in another way.
            self._warn("nvidia-fabricmanager is not running, and without it CUDA fails with error 802 on this type")

    def _add_job_user(self) -> None:
        if self.system.succeeds("getent", "passwd", str(JOB_UID)):
            return
        try:
            if not self.system.succeeds("getent", "group", str(JOB_UID)):
                self.system.run("groupadd", "--gid", str(JOB_UID), JOB_USER)
            ids = ("--uid", str(JOB_UID), "--gid", str(JOB_UID))
            self.system.run("useradd", *ids, "--create-home", "--shell", "/bin/bash", JOB_USER)
        except CommandError as error:
            raise NodeError(f"cannot add the user {JOB_USER} with uid {JOB_UID}: {error}") from None

    def _mount_lustre(self, parameter: str) -> None:
        answer = self._patiently(functools.partial(self.aws.ssm.get_parameter, Name=parameter))
        mount = codec.decode(LustreMount, answer["Parameter"]["Value"])
        mount = replace(mount, efa=mount.efa and self.config.lustre_over_efa)
        lustre.load_client(self.system, mount, self._warn)
        self._patiently(lambda: lustre.mount_file_system(self.system, mount))
        lustre.tune_mount(self.system, self._warn)
        lustre.open_writable_folders(self.system, self._warn)
        self.log.write(f"{mount.source} is mounted at {LUSTRE_MOUNT_POINT}")

    def _run_setup(self, source: S3Object) -> None:
        def on_output(lines: list[str]) -> None:
            self.log.write(*(f"setup: {line}" for line in lines))

        self.on_step(SETUP_STEP)
        script = self._patiently(functools.partial(self._download, source))
        run_setup(self.system, self.clock, script, node_variables(self.config), on_output)
        self.system.write(_SETUP_DONE, "")

    def _download(self, source: S3Object) -> bytes:
        return self.aws.s3.get_object(Bucket=source.bucket, Key=source.key)["Body"].read()
