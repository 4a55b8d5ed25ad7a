"""What each pass does for the file system outside a release: it follows writers, imports and automatic export."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpuyard.aws.fsx import Association, FileSystems
from gpuyard.aws.groups import Group
from gpuyard.aws.stacks import Stack
from gpuyard.state.lease import Lease
from gpuyard.state.records import CLUSTER, LustreState, PoolState, Release
from gpuyard.state.table import Records
from gpuyard.teardown import proof
from gpuyard.teardown.alerts import Alert, Alerts
from gpuyard.teardown.imports import ImportStatus, import_status
from gpuyard.teardown.release import watch_export_queue

# A pool that is parked for one of these causes has had no node since it was deployed.
_NEVER_RAN = ("deploy", "block-start")


@dataclass
class LustreWatch:
    file_systems: FileSystems
    records: Records
    now: float
    # None if the stacks could not be read.
    stack: Stack | None

    @property
    def _lustre(self) -> LustreState | None:
        return self.records.get_if_readable(LustreState, CLUSTER)

    @cached_property
    def _links(self) -> list[Association] | None:
        """None while a deploy or a release is changing them."""
        release = self.records.get_if_readable(Release, CLUSTER)
        if self._lustre is None or self.stack is None or (release and release.under_way):
            return None
        if self.stack.busy or self.stack.never_completed or self.stack.status == "DELETE_FAILED":
            return None
        return self.file_systems.associations(self._lustre.file_system_id)

    def follow_import(self, *, save: bool) -> ImportStatus | None:
        if (lustre := self._lustre) is None or self._links is None:
            return None
        status = import_status(self.file_systems, lustre, self._links)
        if save and status.lustre != lustre:
            self.records.save(status.lustre)
        return status

    def follow_writers(self, groups: Sequence[Group], states: Collection[PoolState]) -> None:
        if (lustre := self._lustre) is None:
            return
        parked_at = max((state.since for state in states if state.cause not in _NEVER_RAN), default=0)
        nodes = any(group.desired or group.instances for group in groups)
        # A pool that came up and went down between two passes shows only in the time of its parking.
        if nodes or parked_at > max(lustre.writer_seen_at or 0, lustre.created_at):
            self.records.save(replace(lustre, writer_seen_at=self.now, drained_at=None))
        elif lustre.writer_seen_at is not None:
            watch_export_queue(self.file_systems, self.records, lustre, self.now)
        elif self.file_systems.writers(lustre.client_group_id):
            # A client that is not a node. Once one has been seen, a release needs the whole proof.
            self.records.save(replace(lustre, writer_seen_at=self.now))

    def keep_exports_on(self, lease: Lease, groups: Sequence[Group], texts: Alerts) -> Iterator[Alert]:
        """Switches automatic export on, whoever or whatever left it off. Yields what people should be told."""
        if (lustre := self._lustre) is None or self._links is None:
            return
        links = proof.exporting_links(self._links)
        problem = proof.unavailable_association(links)
        if problem and problem.lifecycle != "UPDATING" and any(group.desired for group in groups):
            yield texts.of_unavailable_association(problem)
        for link in (link for link in links if not link.exports and link.lifecycle == "AVAILABLE"):
            yield texts.of_export_switched_on(link.folder)
            lease.require()
            self.file_systems.set_exports(link, lustre.export_events)
