"""Carries out a person's command on a deployed cluster, and waits for what follows from it.

While it waits it runs teardown's own passes. So nothing depends on the function being sound, and if this process
ends early, the function carries on.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from gpuyard.aws.clients import Aws
from gpuyard.aws.stacks import Stack, find_stack, find_stacks
from gpuyard.cluster.cdk import deploy_assembly, synthesize
from gpuyard.cluster.deleted_resources import deleted_resources
from gpuyard.cluster.deployed import stored_profile
from gpuyard.cluster.parts import Parts
from gpuyard.cluster.readiness import Build, Readiness, Wait, require_new_enough, require_not_stuck
from gpuyard.cluster.recovery_advice import command_text
from gpuyard.cluster.stack_deletion import delete_stack
from gpuyard.cost.bill import teardown_policy
from gpuyard.cost.pool_settings import pool_settings
from gpuyard.profile import Pool
from gpuyard.profile.prices import lustre_hourly_usd
from gpuyard.state.lease import LEASE_TIMEOUT_SECONDS, lease
from gpuyard.state.operation import kept_in_force
from gpuyard.state.records import CLUSTER, LustreState, Operation, PoolSettings, PoolState, Release
from gpuyard.teardown.cloud import Cloud
from gpuyard.teardown.commands import Commands, NotYetError, require_room_under_cap
from gpuyard.teardown.reconciler import Outcome, Reconciler
from gpuyard.util.clock import Clock
from gpuyard.util.errors import InputError, OperationError, OvertakenError
from gpuyard.util.names import BUCKET_OUTPUT, FILE_SYSTEM_OUTPUT, StackKind
from gpuyard.util.wording import listing, nearest

T = TypeVar("T")

_POLL_SECONDS = 10
_PASSES_WITH_ERRORS = 6
_DELETION_ATTEMPTS = 3


def holds_a_cluster(base: Stack | None) -> bool:
    """Whether the base stack was completed, and its deletion has not begun."""
    return base is not None and base.was_complete


class ClusterHandle:
    # Times the lease, which every computer must agree on. `clock` may run faster, in the sandbox.
    system_clock = Clock()
    _keep_in_force = staticmethod(kept_in_force)

    def __init__(self, aws: Aws, name: str, clock: Clock, say: Callable[[str], None]) -> None:
        base = find_stack(aws, name, "base")
        self.cloud = Cloud(aws, name)
        if base is None or base.empty:
            raise OperationError(f"There is no cluster {name} in {aws.region}. Deploy it first, or check --region.")
        if not holds_a_cluster(base):
            require_not_stuck(self.cloud, "base", {"base": base})
            raise OperationError(f"{base.name} is {base.status}. Try again when that has ended.")
        self.clock, self.say = clock, say
        self.stored = stored_profile(aws, base)
        self.profile = self.stored.profile
        self.policy = teardown_policy(self.profile)
        self.parts = Parts(self.cloud)
        self.outputs = base.outputs
        self.bucket = base.outputs.get(BUCKET_OUTPUT, "")
        self._operation: Operation | None = None
        self._last_wait = ""

    def hourly_usd(self, pool: Pool) -> float | None:
        return pool_settings(pool, self.profile.region, "", 0).hourly_usd(pool.nodes)

    def pools(self, only: str | None) -> list[str]:
        names = [pool.name for pool in self.profile.compute]
        if only is not None and not names:
            raise InputError(f"--pool: {self.profile.name} has no pools, only SageMaker. Leave it out.")
        if only is not None and only not in names:
            guess = nearest(only, names)
            raise InputError(
                f"--pool: there is no pool {only}. " + (f"Did you mean {guess}?" if guess else f"Use {listing(names)}.")
            )
        return [only] if only else names

    @contextlib.contextmanager
    def commands(self) -> Iterator[Commands]:
        require_new_enough(self.cloud.stack("teardown"))
        with lease(self.cloud.table, clock=self.system_clock) as held:
            commands = Commands(self.cloud, self.policy, held, self.clock.now(), self._operation)
            self._restore_records(commands)
            yield commands

    def _restore_records(self, commands: Commands) -> None:
        """Writes anew what the stacks' custom resources once recorded, where that is missing or damaged."""
        records, profile = commands.records, self.profile
        for pool in (pool for pool in profile.compute if pool.name in commands.groups):
            if records.get_if_readable(PoolSettings, pool.name) is None:
                records.save(pool_settings(pool, profile.region, commands.groups[pool.name].name, commands.now))
        if profile.storage.lustre and records.get_if_readable(LustreState, CLUSTER) is None:
            stack = self.cloud.stack("lustre")
            if stack and not stack.busy and FILE_SYSTEM_OUTPUT in stack.outputs:
                # It counts as written to, so that a release needs the whole proof.
                lustre = LustreState(
                    CLUSTER,
                    file_system_id=stack.outputs[FILE_SYSTEM_OUTPUT],
                    client_group_id=self.outputs["FabricGroupId"],
                    created_at=commands.now,
                    hourly_usd=lustre_hourly_usd(profile.storage.lustre, profile.region),
                    writer_seen_at=commands.now,
                )
                records.save(lustre)

    def restore_state(self) -> None:
        """Creates the state table, the alert topic and the log groups again, where someone has deleted them."""
        if not holds_a_cluster(self.cloud.stack("base")):
            raise OperationError(f"{self.profile.name} has been destroyed meanwhile.")
        require_new_enough(self.cloud.stack("teardown"))
        names, restored = self.cloud.names, []
        if table_restored := self.parts.restore_table():
            restored.append(f"the table {names.table}, without its jobs, its holds and this month's spend")
        if self.parts.restore_topic(self.profile.alerts.email):
            restored.append(f"the topic {names.topic}, whose subscribers must confirm again")
        logs = [names.node_logs, names.job_logs, names.function_logs]
        # While the file system exists, the absence of its log is evidence that a release must see.
        if (lustre := self.cloud.stack("lustre")) is None or lustre.never_completed:
            logs.append(names.lustre_logs)
        restored += [f"the log group {name}" for name in logs if self.parts.restore_log_group(name)]
        for what in restored:
            self.say(f"warning: someone had deleted it, so gpuyard has created again {what}.")
        if table_restored:
            with self.commands() as commands:
                commands.record_pools()

    def warn_of_deleted_resources(self) -> None:
        for message in deleted_resources(self.cloud, find_stacks(self.cloud.aws, self.cloud.cluster)):
            self.say(f"warning: {message}")

    def one_pass(self, *, act: bool = True, timeout: float = LEASE_TIMEOUT_SECONDS) -> Outcome:
        if act:
            require_new_enough(self.cloud.stack("teardown"))
        with lease(self.cloud.table, timeout, self.system_clock) if act else contextlib.nullcontext() as held:
            return Reconciler(self.cloud, self.policy, self.clock, held).run()

    def _wait(self, reason: str) -> None:
        if reason != self._last_wait:
            self.say(f"Waiting: {reason}")
        self._last_wait = reason
        self.clock.sleep(_POLL_SECONDS)

    def _pass_until(self, waiting_for: Callable[[Outcome], str | None]) -> Outcome:
        troubled = 0
        while (what := waiting_for(outcome := self.one_pass())) is not None:
            troubled = troubled + 1 if outcome.errors and what == self._last_wait else 0
            if troubled == _PASSES_WITH_ERRORS:
                raise OperationError(f"Nothing is lost, but this cannot go on: {'; '.join(outcome.errors)}")
            self._wait(what)
        return outcome

    def _when_allowed(self, action: Callable[[Commands], T]) -> T:
        """Repeats the action, each time under the lease, until nobody else's work stands in its way."""
        while True:
            try:
                with self.commands() as commands:
                    return action(commands)
            except NotYetError as obstacle:
                self.one_pass()
                self._wait(str(obstacle))

    @contextlib.contextmanager
    def exclusive(self, command: str, check: Callable[[Commands], None] = lambda _: None) -> Iterator[None]:
        """Keeps releases, wakes and other commands' changes away. `check` runs in the lease that begins this."""

        def begin(commands: Commands) -> tuple[Commands, Operation]:
            commands.require_no_other_operation()
            check(commands)
            return commands, commands.begin_operation(command)

        with self._during(*self._when_allowed(begin)):
            yield

    @contextlib.contextmanager
    def _during(self, commands: Commands, operation: Operation) -> Iterator[None]:
        self._operation = operation
        try:
            with self._keep_in_force(commands.records, operation):
                yield
        finally:
            self._operation = None

    def require_same_profile(self) -> None:
        base = self.cloud.stack("base")
        if base and holds_a_cluster(base) and stored_profile(self.cloud.aws, base) != self.stored:
            raise OvertakenError(
                f"Someone has deployed another profile to {self.profile.name} meanwhile, so nothing was changed. "
                "Repeat this command to see what it would do now."
            )

    def hold(self, pools: Collection[str], seconds: float) -> dict[str, PoolState]:
        with self.commands() as commands:
            return commands.hold(pools, seconds)

    def park(
        self,
        pools: Collection[str],
        *,
        at_once: bool,
        everything: bool = False,
        known_jobs: Collection[str] | None = None,
    ) -> None:
        """`known_jobs` are the ids of the jobs that the person has agreed to stop. None stops any."""
        with self.commands() as commands:
            for job in (each.job for each in self.cloud.live_jobs(commands.records) if known_jobs is not None):
                if job.pool in pools and job.id not in (known_jobs or ()):
                    raise OvertakenError(
                        f"The job {job.spec.name} was submitted to {job.pool} meanwhile, so nothing was changed. "
                        "Repeat this command to stop that too."
                    )
            commands.park(pools, at_once=at_once)
            if everything:
                commands.end_warm_pools()

        def waiting_for(outcome: Outcome) -> str | None:
            records = self.cloud.control()
            stopping = [pool for pool in pools if (state := records.get(PoolState, pool)) and state.stop]
            return f"the nodes of {listing(stopping, 'and')} are saving their work" if stopping else None

        self._pass_until(waiting_for)
        records = self.cloud.control()
        if up := [pool for pool in pools if (state := records.get(PoolState, pool)) and state.mode == "up"]:
            raise OvertakenError(f"{listing(up, 'and')} is not parked: someone has run `up` or `run` on it meanwhile.")

    def release(self, *, waive: bool, export_again: bool, at_once: bool) -> None:
        self.restore_state()
        if export_again:
            self.parts.restore_log_group(self.cloud.names.lustre_logs)
        self._when_allowed(lambda commands: commands.release(waive=waive, export_again=export_again, at_once=at_once))
        release = self._await_release()
        if release is None or release.phase != "done":
            problem = release.problem if release and release.problem else "a pool was started meanwhile"
            raise OperationError(
                f"{self.profile.name} is not released, and no file is lost: {problem}.\n"
                "Fix the cause and try again. --export-again sets logged failures aside and exports once more; "
                "--lose-unexported-files deletes without proof."
            )

    def _await_release(self) -> Release | None:
        def waiting_for(outcome: Outcome) -> str | None:
            if (release := outcome.release) is None or not release.under_way:
                return None
            if release.problem and release.deletions_asked > _DELETION_ATTEMPTS:
                raise OperationError(
                    f"{release.problem}\nIt may still bill. Teardown goes on trying. Fix the cause, and run "
                    f"{command_text(self.cloud, 'release')}."
                )
            return release.waiting_for or release.phase

        return self._pass_until(waiting_for).release

    def require_room(self, pools: Collection[str]) -> None:
        if any(pool.name in pools and not pool.prepaid for pool in self.profile.compute):
            require_room_under_cap(self.policy, self.cloud.control(), self.clock.now())

    def require_startable(self, commands: Commands, pools: Collection[str]) -> None:
        """Refuses before a rebuild what would be refused after it."""
        self.require_room(pools)
        chosen = (pool for pool in self.profile.compute if pool.name in pools)
        ended = [commands.ended_reservation(pool.name, pool.purchase, pool.reservation_id) for pool in chosen]
        if ended and all(ended):
            raise OperationError("\n".join(filter(None, ended)))

    def up(
        self, sizes: Mapping[str, int], shown: Mapping[str, int] | None = None, *, accept_partial_import: bool = False
    ) -> list[str]:
        """`shown` has the pools' sizes as they were when the person agreed to any loss of nodes."""

        def check(commands: Commands) -> None:
            self.require_startable(commands, sizes)
            for pool, group in commands.groups.items() if shown is not None else ():
                if group.desired > max(sizes.get(pool, group.desired), (shown or {}).get(pool, 0)):
                    raise OvertakenError(
                        f"Someone has taken {pool} to {group.desired} nodes meanwhile, so nothing was changed. "
                        "Repeat this command to see how many of them it would terminate."
                    )

        return self.when_ready(
            "up", lambda commands: commands.up(sizes), check, accept_partial_import=accept_partial_import
        )

    def when_ready(
        self,
        command: str,
        action: Callable[[Commands], T],
        check: Callable[[Commands], None],
        *,
        kinds: Sequence[StackKind] | None = None,
        accept_partial_import: bool = False,
    ) -> T:
        """Waits and rebuilds until the cluster is ready, and acts in the lease that found it so.

        `check` repeats the command's own checks, before each step. `kinds` are by default Lustre and compute.
        """
        wanted: dict[StackKind, object] = {"lustre": self.profile.storage.lustre, "compute": self.profile.compute}
        kinds = [kind for kind in wanted if wanted[kind]] if kinds is None else kinds
        readiness, built = Readiness(self.parts, kinds, self.bucket, accept_partial_import), False
        with contextlib.ExitStack() as building:
            while True:
                with self.commands() as commands:
                    self.require_same_profile()
                    check(commands)
                    if (step := readiness.next_step(commands)) is None:
                        return action(commands)
                    if self._operation is None and (isinstance(step, Build) or step.is_part_of_building):
                        building.enter_context(self._during(commands, commands.begin_operation(command)))
                    if isinstance(step, Build) and "compute" in step.kinds:
                        commands.keep_new_pools_parked([pool.name for pool in self.profile.compute])
                    release = commands.records.get(Release, CLUSTER)
                if isinstance(step, Wait):
                    self._wait(step.reason)
                    if release and release.under_way:
                        self._await_release()
                elif built:
                    raise OperationError(
                        f"Nothing was started, because {listing(step.kinds, 'and')} would have to be rebuilt a second "
                        f"time. Check this computer's clock, and look at {command_text(self.cloud, 'status')}."
                    )
                else:
                    self._rebuild(step)
                    built = True

    def _rebuild(self, build: Build) -> None:
        self.restore_state()
        stacks = [self.cloud.names.stack(kind) for kind in build.kinds]
        self.say(f"Rebuilding {listing(stacks, 'and')} from the profile that is stored with the cluster.")
        with tempfile.TemporaryDirectory(prefix="gpuyard-") as folder:
            synthesize(self.stored.write(Path(folder)), assembly := Path(folder, "assembly"))
            if build.replaces_teardown:
                delete_stack(self.cloud.aws, self.cloud.cluster, "teardown", self.clock, self.say)
            deploy_assembly(assembly, self.profile.region, stacks)
