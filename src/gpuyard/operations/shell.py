"""Which node a shell is to be on."""

from __future__ import annotations

import re
from collections.abc import Collection

from gpuyard.state.job_records import Job
from gpuyard.teardown.cloud import Cloud
from gpuyard.util.errors import InputError, OperationError
from gpuyard.util.wording import listing


def choose_node(cloud: Cloud, pools: Collection[str], wanted: str) -> str:
    if not pools:
        raise InputError(f"{cloud.cluster} has no pools, and gpuyard opens no shell in a SageMaker job.")
    groups = (group for group in cloud.groups() if group.pool in pools)
    nodes = {group.pool: sorted(each.id for each in group.instances if not each.leaving) for group in groups}
    up = [pool for pool, instances in nodes.items() if instances]
    if not up:
        raise OperationError(f"There is no node in {listing(pools)}. `gpuyard up` starts some.")
    if any(wanted in instances for instances in nodes.values()):
        return wanted
    if len(up) > 1:
        raise InputError(f"Several pools are up. Give --pool {listing(up)}.")
    instances = nodes[up[0]]
    if not re.fullmatch("[0-9]{1,9}", wanted) or int(wanted) >= len(instances):
        raise InputError(f"--node: give 0 to {len(instances) - 1}, or an instance id from `gpuyard status`.")
    job = cloud.table.get_if_readable(Job, up[0])
    ranked = cloud.job_nodes(job.id) if job else []
    in_order = (
        [*ranked, *(each for each in instances if each not in ranked)] if {*ranked} <= {*instances} else instances
    )
    return in_order[int(wanted)]
