"""`gpuyard shell`: chooses a node, and builds the program that opens a shell or runs a command on it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Sequence

from gpuyard.aws import ssm
from gpuyard.aws.clients import Aws
from gpuyard.cluster.handle import ClusterHandle
from gpuyard.node.config import JOB_USER
from gpuyard.operations.ssh import ssh_program
from gpuyard.state.job_records import Job
from gpuyard.util.errors import InputError, OperationError
from gpuyard.util.wording import listing

# The node's shell gets the script as one argument, which Linux limits to 128 KiB.
_LONGEST_SCRIPT = 100_000


def choose_node(cluster: ClusterHandle, pools: Collection[str], wanted: str) -> str:
    """Returns the instance id of the node that `--node` names by its id or its rank."""
    if not pools:
        raise InputError(f"{cluster.id.name} has no pools, and gpuyard cannot connect to a SageMaker job.")
    groups = (group for group in cluster.clients.groups.find_all() if group.pool in pools)
    nodes = {group.pool: sorted(each.id for each in group.instances if not each.leaving) for group in groups}
    up = [pool for pool, instances in nodes.items() if instances]
    if not up:
        raise OperationError(f"There is no node in {listing(pools)}. Run `gpuyard up` to start some.")
    if any(wanted in instances for instances in nodes.values()):
        return wanted
    if len(up) > 1:
        raise InputError(f"Several pools are up. Give --pool {listing(up)}.")
    instances = nodes[up[0]]
    if not re.fullmatch("[0-9]{1,9}", wanted) or int(wanted) >= len(instances):
        raise InputError(f"--node: give 0 to {len(instances) - 1}, or an instance id from `gpuyard status`.")
    job = cluster.table.get_if_readable(Job, up[0])
    ranked = cluster.table.job_nodes(job.id) if job else []
    in_order = (
        [*ranked, *(each for each in instances if each not in ranked)] if {*ranked} <= {*instances} else instances
    )
    return in_order[int(wanted)]


def shell_program(aws: Aws, instance: str, *, as_admin: bool) -> ssm.Program:
    """Starts an interactive session on an instance, and returns the program that connects the terminal to it."""
    if as_admin:
        return ssm.start_session(aws, instance)
    return ssm.start_session(aws, instance, "AWS-StartInteractiveCommand", command=f"sudo -iu {JOB_USER}")


def remote_script(command: Sequence[str]) -> str:
    """Returns the script that runs a command with the variables of a login shell. Raises if the command is too long."""
    # Whatever the profile scripts print goes to standard error, and they cannot read the command's input.
    run = 'exec -- "$@" <&3 >&4 3<&- 4>&-'
    script = f"exec {shlex.join(['bash', '-lc', run, 'gpuyard', *command])} 3<&0 4>&1 </dev/null >&2"
    if len(os.fsencode(script)) > _LONGEST_SCRIPT:
        raise InputError(
            f"The command is longer than {_LONGEST_SCRIPT:,} bytes. "
            "Send it as a script instead: gpuyard shell CLUSTER -- bash -s < script.sh"
        )
    return script


def command_program(aws: Aws, instance: str, script: str, *, as_admin: bool, terminal: bool) -> ssm.Program:
    """Returns the program that runs a script on an instance, with this computer's streams, and exits with its status.

    It uses SSH, because Session Manager's own documents mix the two output streams with the plugin's messages.
    """
    # ssm-user does not exist until a node's first interactive session.
    user = "root" if as_admin else JOB_USER
    return ssh_program(aws, instance, user=user, flags=["-t" if terminal else "-T"], script=script)
