"""`gpuyard shell`: chooses a node, and builds the command that opens a Session Manager shell on it."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Collection

from gpuyard.cluster.handle import ClusterHandle
from gpuyard.node.config import JOB_USER
from gpuyard.state.job_records import Job
from gpuyard.util.errors import InputError, OperationError
from gpuyard.util.wording import listing


def choose_node(cluster: ClusterHandle, pools: Collection[str], wanted: str) -> str:
    """Returns the instance id of the node that `--node` names by its id or its rank."""
    if not pools:
        raise InputError(f"{cluster.id.name} has no pools, and gpuyard opens no shell in a SageMaker job.")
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


def session_command(instance: str, region: str, *, as_admin: bool) -> list[str]:
    """Returns the AWS CLI command that opens a shell on an instance. Raises if the CLI or its plugin is missing."""
    if missing := [tool for tool in ("aws", "session-manager-plugin") if shutil.which(tool) is None]:
        raise OperationError(
            f"A shell needs the AWS CLI and its Session Manager plugin, and `{missing[0]}` is not on the path. "
            f"Install it, or connect to {instance} from the EC2 console."
        )
    command = ["aws", "ssm", "start-session", "--region", region, "--target", instance]
    if as_admin:
        return command
    parameters = json.dumps({"command": [f"sudo -iu {JOB_USER}"]})
    return [*command, "--document-name", "AWS-StartInteractiveCommand", "--parameters", parameters]
