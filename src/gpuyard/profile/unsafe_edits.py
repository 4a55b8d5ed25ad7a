"""Which edits to a deployed cluster would lose data or strand nodes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpuyard.profile.model import Profile
from gpuyard.profile.rules.storage import overlap
from gpuyard.util.names import StackKind

# Running nodes would keep the old value while their replacements got the new one.
_FIXED_WHILE_RUNNING = ("purchase", "on_demand_nodes", "reservation_id", "instance_type", "placement_group")


@dataclass(frozen=True)
class Refusal:
    field: str
    change: str
    first: str

    def __str__(self) -> str:
        return f"{self.field}: {self.change}. Run `{self.first}` first."


def refusals(
    new: Profile,
    deployed: Mapping[StackKind, Profile],
    running_pools: Collection[str],
    end_sagemaker_job: str | None = None,
) -> list[Refusal]:
    """`end_sagemaker_job` is the command that ends a SageMaker job or its warm pool, if either still runs."""
    changes: dict[str, str] = {}
    if "lustre" in deployed or ("compute" in deployed and new.compute):
        changes |= _differences(_place(deployed["base"]), _place(new))
    if "lustre" in deployed:
        changes |= dict(_lustre_changes(deployed["lustre"], new))
    found = [Refusal(field, change, f"gpuyard release {new.name}") for field, change in changes.items()]
    if "compute" in deployed:
        found += _pool_refusals(deployed["compute"], new, running_pools)
    if first := end_sagemaker_job:
        under = _differences(_place(deployed["base"]), _place(new)) | (
            {} if new.sagemaker else {"sagemaker": "is removed"}
        )
        if deployed["base"].has_network and not new.has_network:
            under["network"] = "is removed"
        found += [Refusal(field, f"{change} under a SageMaker job", first) for field, change in under.items()]
    return found


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    def word(value: Any) -> str:
        return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)

    return {key: f"changes from {word(old[key])} to {word(new[key])}" for key in old if old[key] != new[key]}


def _place(profile: Profile) -> dict[str, Any]:
    return {
        **{f"network.{key}": value for key, value in profile.network},
        "storage.checkpoints.bucket": profile.storage.checkpoints.bucket,
        "storage.checkpoints.prefix": profile.checkpoint_prefix,
    }


def _lustre_changes(old: Profile, new: Profile) -> Iterator[tuple[str, str]]:
    before, after = old.storage.lustre, new.storage.lustre
    assert before is not None
    if after is None:
        yield "storage.lustre", "is removed, which would leave the file system behind and billing"
        return
    replacing = [
        {
            "storage.lustre.type": s.type,
            "storage.lustre.throughput_per_tib": s.tier,
            "storage.lustre.efa": s.efa,
        }
        for s in (before, after)
    ]
    for field, change in _differences(*replacing).items():
        yield field, f"{change}, which replaces the file system"
    if after.capacity_gib < before.capacity_gib:
        yield (
            "storage.lustre.capacity_gib",
            f"falls from {before.capacity_gib} to {after.capacity_gib}, but FSx only grows",
        )
    linked = old.storage.datasets
    for name, dataset in new.storage.datasets.items():
        if name in linked and linked[name].uri != dataset.uri:
            yield f"storage.datasets.{name}", f"changes from {linked[name].uri} to {dataset.uri}"
        # CloudFormation makes the new link before it removes the old one.
        elif twin := next(
            (other for other in linked if other != name and overlap(linked[other].uri, dataset.uri)), None
        ):
            yield (
                f"storage.datasets.{name}",
                f"overlaps the deployed dataset {twin}, and FSx links a folder only once",
            )


def _pool_refusals(old: Profile, new: Profile, running_pools: Collection[str]) -> Iterator[Refusal]:
    pools = {pool.name: pool for pool in new.compute}
    for before in (pool for pool in old.compute if pool.name in running_pools):
        field, park = f"compute.{before.name}", f"gpuyard park {new.name} --pool {before.name}"
        if before.name not in pools:
            yield Refusal(field, "is removed or renamed, which would terminate its running nodes", park)
            continue
        if new.storage.lustre and not old.storage.lustre:
            yield Refusal(
                "storage.lustre", f"is added, and the running nodes of {before.name} would not mount it", park
            )
        settings = [
            {key: getattr(pool, key) for key in _FIXED_WHILE_RUNNING} | {"efa": pool.uses_efa}
            for pool in (before, pools[before.name])
        ]
        for key, change in _differences(*settings).items():
            yield Refusal(f"{field}.{key}", f"{change} under running nodes", park)
