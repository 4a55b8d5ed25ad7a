"""Which checkpoint `jobs` and `status` show as the newest that is safe in S3."""

import pytest

from gpuyard.jobs.checkpoints import newest_checkpoint
from gpuyard.jobs.status import SafeCheckpoint
from gpuyard.node.checkpoints.states import Entry, State, manifest_name
from gpuyard.node.checkpoints.store import Store
from gpuyard.util import codec
from gpuyard.util.clock import Clock, iso_time
from tests.support.checkpoint_simulation.storages import COMMITS, PLAIN
from tests.support.checkpoint_simulation.world import SimulatedBucket, World

# Each file's size, and when it was written.
FIRST = {"step-9/shard-0": (500, 100), "step-9/shard-1": (500, 101)}
SECOND = {"step-10/shard-0": (500, 200), "step-10/shard-1": (500, 201)}
SHOWS_FIRST = SafeCheckpoint("step-9", iso_time(101), 1000)
SHOWS_SECOND = SafeCheckpoint("step-10", iso_time(201), 1000)


class Checkpoints:
    def __init__(self):
        self._world = World()
        self._bucket = SimulatedBucket(self._world)

    def store(self, files):
        for name, (size, at) in files.items():
            self._world.time = at
            self._bucket.put(PLAIN + name, bytes(size))

    def export_state(self, number, files):
        """FSx exports the manifest of a state on Lustre like any other file, so it can arrive before its files."""
        state = State(files={name: Entry(name, size, at * 10**9) for name, (size, at) in files.items()})
        self._bucket.write({f"{COMMITS}lustre/{manifest_name(number)}": codec.encode(state)})

    def newest(self, *, from_lustre=False):
        return newest_checkpoint(Store(self._bucket, "p", "job", deletions=True), Clock(), from_lustre=from_lustre)


@pytest.fixture
def checkpoints():
    return Checkpoints()


@pytest.mark.parametrize("from_lustre", [False, True])
def test_the_newest_is_chosen_by_time_and_not_by_name(checkpoints, from_lustre):
    checkpoints.store(FIRST | SECOND)
    assert checkpoints.newest(from_lustre=from_lustre) == SHOWS_SECOND


def test_logs_alone_are_no_checkpoint(checkpoints):
    checkpoints.store({"train.log": (5000, 100)})
    assert checkpoints.newest() is None


def test_later_settings_and_logs_are_not_taken_for_the_checkpoint(checkpoints):
    checkpoints.store(FIRST | {"config.json": (99, 300), "train.log": (5000, 300)})
    assert checkpoints.newest() == SHOWS_FIRST


def test_a_small_file_that_changes_does_not_make_a_checkpoint_look_new(checkpoints):
    checkpoints.store(FIRST | {"step-9/heartbeat": (10, 300)})
    assert checkpoints.newest() == SafeCheckpoint("step-9", iso_time(101), 1010)


def test_a_checkpoint_on_lustre_is_shown_once_all_of_it_is_exported(checkpoints):
    checkpoints.export_state(1, FIRST)
    assert checkpoints.newest(from_lustre=True) is None
    checkpoints.store(FIRST | {"step-10/shard-1": SECOND["step-10/shard-1"]})
    checkpoints.export_state(2, FIRST | SECOND)
    assert checkpoints.newest(from_lustre=True) == SHOWS_FIRST
    checkpoints.store(SECOND)
    assert checkpoints.newest(from_lustre=True) == SHOWS_SECOND


def test_the_export_of_an_earlier_version_does_not_count_for_a_rewritten_file(checkpoints):
    for number, at in enumerate((100, 200), start=1):
        checkpoints.export_state(number, {"last.ckpt": (500, at)})
    checkpoints.store({"last.ckpt": (500, 105)})
    assert checkpoints.newest(from_lustre=True) == SafeCheckpoint("last.ckpt", iso_time(100), 500)
