"""One node's life under a real kernel, cloud-init and systemd, from the user data of a deployed launch template.

It is a single test, since each step needs the machine that the step before has left, and a boot takes minutes.
"""

import base64
import json
import re
import resource
from pathlib import Path

import pytest

from gpuyard.node.config import JOB_UID, JOB_USER, LOCAL_DISKS
from gpuyard.state.records import NodeReport
from gpuyard.teardown.clients import ClusterClients
from tests.guest.machine import Guest, built_image
from tests.support.audit import audited_sandbox
from tests.support.commands import User, eventually
from tests.support.jobs import SMALL_TYPE, Yard
from tests.support.profiles import LUSTRE, write_profile

HERE = Path(__file__).parent
AGENT = "gpuyard-node.service"


@pytest.mark.full
def test_a_real_node_runs_a_job_through_agent_restarts_oom_kills_and_reboots(tmp_path):
    image = built_image()
    # The sandbox boots none of its own stand-in machines, so the guest is the group's one instance.
    with audited_sandbox(max_nodes=0) as sandbox:
        yard = DeployedCluster(sandbox, tmp_path)
        instance_id, user_data = launched_instance(yard.aws)
        with Guest(image, sandbox, instance_id, SMALL_TYPE, user_data) as guest:
            node = Node(yard, guest)
            runs_setup_once_though_the_agent_restarts(node)
            becomes_ready(node)
            runs_a_job_as_its_user_with_its_limits(node)
            keeps_the_job_through_restarts_of_the_agent(node)
            keeps_the_job_when_a_child_runs_out_of_memory(node)
            restarts_the_job_when_its_rank_runs_out_of_memory(node)
            saves_and_resumes_the_job_across_a_reboot(node)
            has_lost_and_repeated_no_output(node)
            resumes_the_job_after_the_machine_crashes(node)
            finishes_the_job(node)


class DeployedCluster(Yard):
    """One node with Lustre and a `setup` script, deployed by `gpuyard deploy` and so by the real CDK CLI."""

    def __init__(self, sandbox, folder):
        User.__init__(self, sandbox)
        self.clients = ClusterClients.of(self.aws, "demo")
        compute = {"instance_type": SMALL_TYPE, "nodes": 1, "setup": str(HERE / "setup.sh")}
        profile = write_profile(folder, compute=compute, storage__lustre=LUSTRE)
        self.gpuyard("deploy", profile, "--yes")


def launched_instance(aws):
    """The id of the instance that the pool's group has launched, and the user data of its launch template."""

    def group_with_an_instance():
        (group,) = aws.autoscaling.describe_auto_scaling_groups()["AutoScalingGroups"]
        return group["Instances"] and group

    group = eventually(group_with_an_instance)
    (instance,), template = group["Instances"], group["LaunchTemplate"]
    (version,) = aws.ec2.describe_launch_template_versions(
        LaunchTemplateId=template["LaunchTemplateId"], Versions=[template["Version"]]
    )["LaunchTemplateVersions"]
    return instance["InstanceId"], base64.b64decode(version["LaunchTemplateData"]["UserData"])


class Node:
    """The guest as the cluster sees it, and as root on it does."""

    def __init__(self, yard, guest):
        self.yard, self.guest, self.shell = yard, guest, guest.shell

    def report(self):
        report = self.yard.clients.table.get(NodeReport, self.guest.instance_id)
        assert report is None or report.status != "failed", report
        return report

    def log(self):
        pages = self.yard.aws.logs.get_paginator("filter_log_events").paginate(logGroupName="/gpuyard/demo/nodes")
        log = "\n".join(pages.search("events[].message"))
        assert "boot failed" not in log, log
        return log

    def await_log(self, line, times=1):
        self.guest.wait_until(lambda: self.log().splitlines().count(line) >= times)

    def await_output(self, pattern, times=1):
        """Waits until the job has printed it so many times, and returns the last match. The job must not end."""

        def matches():
            job, output = self.yard.job, self.yard.output()
            assert job.is_live, f"{job}\n{output}"
            return re.findall(pattern, output)[times - 1 :]

        return self.guest.wait_until(matches)[-1]

    def await_more_steps(self):
        self.await_output(r"step \d+ done", times=self.yard.output().count(" done") + 5)

    def order(self, order):
        self.shell(f"touch /fsx/scratch/{order}")

    def pids(self, pattern):
        return self.shell(f"pgrep --full '^{pattern}' || true").split()

    def job_pids(self):
        return self.shell(f"pgrep --cgroup '{self.job_cgroup()}'").split()

    def job_cgroup(self):
        return json.loads(self.await_output("process: (.*)"))["cgroup"].removeprefix("0::")


def runs_setup_once_though_the_agent_restarts(node):
    node.await_log("setup: waiting for the test")
    assert node.shell("ip -oneline route show | cut -d' ' -f1") == "10.0.2.0/24", "the guest has another route"
    node.shell(f"systemctl restart {AGENT}")
    # The new agent shows the script's output again, from its start.
    node.await_log("setup: waiting for the test", times=2)
    assert node.report().status == "booting"
    node.shell("touch /run/finish-setup")
    node.await_log("ready")
    assert "setup: setup is complete" in node.log()
    assert node.shell("cat /var/log/setup-runs") == "root demo"


def becomes_ready(node):
    node.guest.wait_until(lambda: (report := node.report()).status == "ready" and report.activity != "unknown")
    (instance,) = node.yard.status("demo")["pools"][0]["instances"]
    assert (instance["id"], instance["status"], instance["warnings"]) == (node.guest.instance_id, "ready", [])
    assert node.shell("systemctl is-system-running") == "running"
    timers = node.shell("systemctl is-enabled apt-daily.timer apt-daily-upgrade.timer || true")
    assert timers.split() == ["disabled"] * 2
    for point in ("/", LOCAL_DISKS):
        options = node.shell(f"cat /proc/fs/ext4/$(basename $(findmnt --noheadings --output=SOURCE {point}))/options")
        assert "noinit_itable" in options.split()
    assert node.shell(f"loginctl show-user {JOB_USER} --property=Linger --value") == "yes"
    assert node.shell("stat --format=%U /fsx/{checkpoints,work,scratch}").split() == [JOB_USER] * 3


def runs_a_job_as_its_user_with_its_limits(node):
    node.yard.run(HERE / "job", "--detach", "--name", "steps", "--", "job.py")
    process = json.loads(node.await_output("process: (.*)"))
    assert re.fullmatch(r"0::/system\.slice/gpuyard-steps\..*-attempt-1\.scope", process.pop("cgroup"))
    assert process == {
        "user": JOB_USER,
        "uids": [JOB_UID] * 3,
        "gids": [JOB_UID],
        "locked_memory": [resource.RLIM_INFINITY] * 2,
        "open_files": [1048576] * 2,
        "variables": {"HOME": f"/home/{JOB_USER}", "RANK": "0", "GPUYARD_POOL": "main", "FROM_SETUP": "yes"},
    }
    node.await_output("starting after step 0")
    assert set(node.pids(r"\S+ -m torch.distributed.run")) & set(node.job_pids())


def keeps_the_job_through_restarts_of_the_agent(node):
    processes = node.job_pids()
    main_pid = f"systemctl show {AGENT} --property=MainPID --value"
    for interruption in (f"systemctl restart {AGENT}", f"systemctl kill --kill-whom=main --signal=KILL {AGENT}"):
        old_agent = node.shell(main_pid)
        node.shell(interruption)
        node.guest.wait_until(lambda old_agent=old_agent: node.shell(main_pid) not in ("0", old_agent))
        # Only an agent sends the job's output on.
        node.await_more_steps()
    assert (node.job_pids(), node.yard.job.attempts) == (processes, 1)
    assert len(node.pids("setup-daemon")) == 1


def keeps_the_job_when_a_child_runs_out_of_memory(node):
    processes = node.job_pids()
    node.order("exhaust-memory-in-a-child")
    assert node.await_output(r"the child ended with (\S+)") == "-9"
    assert f"task_memcg={node.job_cgroup()}," in node.shell("dmesg | grep oom-kill:")
    node.await_more_steps()
    assert "got SIGTERM" not in node.yard.output()
    assert (node.job_pids(), node.yard.job.attempts) == (processes, 1)


def restarts_the_job_when_its_rank_runs_out_of_memory(node):
    (old_bystander,) = node.pids("bystander")
    node.order("exhaust-memory")
    assert int(node.await_output(r"starting after step (\d+)", times=2)) > 0
    events = node.yard.gpuyard("logs", "demo").stderr
    assert re.search("attempt 1 has ended: rank 0 on i-.* was killed by signal 9", events), events
    assert old_bystander not in node.pids("bystander"), "what the first attempt left running was not killed"


def saves_and_resumes_the_job_across_a_reboot(node):
    node.await_more_steps()
    node.guest.reboot()
    resumed = node.await_output(r"starting after step (\d+)", times=3)
    output = node.yard.output()
    assert f"saved step {resumed} on SIGTERM" in output, output
    assert node.shell(f"cat {LOCAL_DISKS}/step") == resumed
    events = node.yard.gpuyard("logs", "demo").stderr
    assert re.search("attempt 2 has ended: .*SIGTERM that gpuyard did not send", events), events
    assert node.report().status == "ready"
    assert node.log().count("is mounted at /fsx") == 2
    assert node.shell("cat /var/log/setup-runs") == "root demo"


def has_lost_and_repeated_no_output(node):
    node.await_more_steps()
    steps = [int(step) for step in re.findall(r"step (\d+) done", node.yard.gpuyard("logs", "demo").stdout)]
    assert steps == list(range(1, len(steps) + 1))


def resumes_the_job_after_the_machine_crashes(node):
    saved = node.await_output(r"saved step (\d+)")
    node.guest.crash()
    assert node.await_output(r"starting after step (\d+)", times=4) == saved
    events = node.yard.gpuyard("logs", "demo").stderr
    assert re.search("attempt 3 has ended: .*the node rebooted", events), events


def finishes_the_job(node):
    node.order("finish")
    node.guest.wait_until(lambda: not node.yard.job.is_live)
    (job,) = node.yard.jobs()
    assert (job["state"], job["attempts"]) == ("succeeded", 4)
    node.guest.wait_until(lambda: not node.shell("systemctl list-units --no-legend 'gpuyard-*.scope'"))
