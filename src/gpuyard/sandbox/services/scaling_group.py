"""Extends moto's Auto Scaling group, so that launches can fail or be suspended, and are recorded as activities."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from moto.autoscaling import models

from gpuyard.sandbox.context import Json, SandboxContext, new_id
from gpuyard.util.clock import iso_time

_SECONDS_BETWEEN_RECORDED_FAILURES = 60


@dataclass(frozen=True)
class LaunchFailure:
    """The status code and the message of a scaling activity that failed."""

    # The status is `Failed` if EC2 rejects the launch, and `Cancelled` if the instance is terminated before it is in
    # service.
    status: str
    message: str


class ScalingGroup(models.FakeAutoScalingGroup):
    """An Auto Scaling group. Its methods run under `moto_lock`, so they cannot call the sandbox's API."""

    def __init__(
        self,
        context: SandboxContext,
        launch_failure: Callable[[ScalingGroup], LaunchFailure | None],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._context, self._launch_failure = context, launch_failure
        # The group's scaling activities, oldest first.
        self.activities: list[Json] = []
        self._suspension_reasons: dict[str, str] = {}
        self._failing_since: float | None = None
        self._last_failure = (0.0, LaunchFailure("", ""))
        super().__init__(*args, **kwargs)

    @property
    def suspended_processes(self) -> list[dict[str, str]]:
        return [{"ProcessName": name, "SuspensionReason": why} for name, why in self._suspension_reasons.items()]

    @suspended_processes.setter
    def suspended_processes(self, processes: list[str]) -> None:
        by_user = f"User suspended at {iso_time(self._context.clock.now())}"
        self._suspension_reasons = {name: self._suspension_reasons.get(name, by_user) for name in processes}

    @property
    def template_data(self) -> Json:
        template = self.ec2_launch_template
        return dict(template.get_version(self.launch_template_version).data) if template else {}

    def update(self, *args: Any, **kwargs: Any) -> None:
        if kwargs["desired_capacity"] is None:
            # moto would compare new bounds with the number of instances, and not with the desired capacity.
            min_size = self.min_size if kwargs["min_size"] is None else kwargs["min_size"]
            max_size = self.max_size if kwargs["max_size"] is None else kwargs["max_size"]
            kwargs["desired_capacity"] = min(max(self.desired_capacity or 0, min_size or 0), max_size or 0)
        # moto forgets the policy in an update that does not repeat it.
        policy = self.mixed_instances_policy
        super().update(*args, **kwargs)
        if not self.mixed_instances_policy and not kwargs.get("launch_template"):
            self.mixed_instances_policy = policy

    def set_desired_capacity(self, new_capacity: int | None) -> None:
        self.desired_capacity = self.min_size if new_capacity is None else new_capacity
        self.reconcile()

    def reconcile(self) -> None:
        """Launches or terminates instances, as far as it can, until the group has its desired capacity."""
        missing = (self.desired_capacity or 0) - len(self.active_instances())
        if missing > 0:
            self.replace_autoscaling_group_instances(missing, self.get_propagated_tags())
            return
        self._failing_since = None
        if missing < 0 and "Terminate" not in self._suspension_reasons:
            self.terminate([each for each in self.active_instances() if not each.protected_from_scale_in][:-missing])

    def terminate(self, instances: list[models.InstanceState]) -> None:
        if not instances:
            return
        self.instance_states = [each for each in self.instance_states if each not in instances]
        self.ec2_backend.terminate_instances([each.instance_id for each in instances])
        for each in instances:
            self.record(f"Terminating EC2 instance: {each.instance_id}")

    def replace_autoscaling_group_instances(self, count_needed: int, propagated_tags: dict[str, str]) -> None:
        # moto replaces a terminated instance even if the group has more than it wants.
        count = min(count_needed, (self.desired_capacity or 0) - len(self.active_instances()))
        if count <= 0 or "Launch" in self._suspension_reasons:
            self._failing_since = None
        elif failure := self._launch_failure(self):
            self._fail(failure)
        else:
            self._failing_since = None
            super().replace_autoscaling_group_instances(count, propagated_tags)
            for each in self.instance_states[-count:]:
                self.record(f"Launching a new EC2 instance: {each.instance_id}")

    def _fail(self, failure: LaunchFailure) -> None:
        """Records a failed launch, and suspends the Launch process once launches have failed for long enough."""
        now = self._context.clock.now()
        recorded_at, recorded = self._last_failure
        if (
            self._failing_since is None
            or failure != recorded
            or now - recorded_at >= _SECONDS_BETWEEN_RECORDED_FAILURES
        ):
            self._last_failure = now, failure
            instance = f": {new_id('i')}" if failure.status == "Cancelled" else ""
            self.record(f"Launching a new EC2 instance{instance}.  Status Reason: {failure.message}", failure)
        self._failing_since = self._failing_since or now
        if now - self._failing_since >= self._context.settings.durations.suspension:
            self._suspension_reasons["Launch"] = f"Administrative suspension at {iso_time(now)}"
            self._failing_since = None

    def record(self, description: str, failure: LaunchFailure | None = None) -> None:
        """Adds a scaling activity."""
        now = self._context.clock.now()
        self.activities.append(
            {
                "ActivityId": str(uuid.uuid4()),
                "AutoScalingGroupName": self.name,
                "AutoScalingGroupARN": self.arn,
                "Description": description,
                "Cause": f"At {iso_time(now)} the desired capacity was {self.desired_capacity}.",
                "StartTime": now,
                "EndTime": now,
                "Progress": 100,
                "StatusCode": failure.status if failure else "Successful",
                "StatusMessage": failure.message if failure else None,
            }
        )
