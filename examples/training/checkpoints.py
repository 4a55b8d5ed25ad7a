"""Sharded checkpoints that survive the loss of a node at any moment.

Each rank writes its share of the tensors to step-N/shard-R-of-W.pt. A checkpoint is complete when all W are there.
There is no marker file, because without a shared file system it could reach S3 before another node's shard does.
"""

import shutil

import torch
import torch.distributed as dist

KEPT = 2


def _complete_sets(folder):
    """Yields each complete set of shards in a step's folder.

    There can be several, because the folder may also hold the shards of an earlier run with another number of ranks.
    """
    for world_size in {int(shard.stem.rpartition("-")[2]) for shard in folder.glob("shard-*-of-*.pt")}:
        shards = [folder / f"shard-{rank}-of-{world_size}.pt" for rank in range(world_size)]
        if all(shard.exists() for shard in shards):
            yield shards


def _step_of(folder):
    return int(folder.name.removeprefix("step-"))


def save(root, step, model, optimizer):
    """Writes this rank's shard of a checkpoint, and deletes all but the newest KEPT checkpoints."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    own_parameters = list(enumerate(model.parameters()))[rank::world_size]
    folder = root / f"step-{step:08}"
    folder.mkdir(parents=True, exist_ok=True)
    # The shard is written under a temporary name first, so that it is either complete or absent.
    partial = folder / f"shard-{rank}-of-{world_size}.tmp"
    torch.save(
        {index: (parameter.detach(), optimizer.state[parameter]) for index, parameter in own_parameters}, partial
    )
    partial.replace(partial.with_suffix(".pt"))
    dist.barrier()
    # Every rank deletes old checkpoints, because each node may have its own folder. Later steps are left over from a
    # lost attempt, and do not count.
    for old in sorted(each for each in root.glob("step-*") if _step_of(each) <= step)[:-KEPT]:
        shutil.rmtree(old, ignore_errors=True)


def resume(root, model, optimizer):
    """Loads the newest complete checkpoint and returns its step. Returns 0 if there is none."""
    found = {_step_of(folder): shards for folder in root.glob("step-*") for shards in _complete_sets(folder)}
    # The ranks must agree, even if one node sees a file that another does not yet.
    seen = [None] * dist.get_world_size()
    dist.all_gather_object(seen, set(found))
    step = max(set.intersection(*seen), default=0)
    if step:
        saved = {index: entry for shard in found[step] for index, entry in torch.load(shard, "cpu").items()}
        with torch.no_grad():
            for index, parameter in enumerate(model.parameters()):
                parameter.copy_(saved[index][0])
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {i: state for i, (_, state) in saved.items()}})
    return step
