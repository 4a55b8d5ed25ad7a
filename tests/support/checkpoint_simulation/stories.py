"""Nodes without Lustre in virtual time, for tests that tell one story."""

import os
from random import Random

from tests.support.checkpoint_simulation.script import read_folder
from tests.support.checkpoint_simulation.storages import PLAIN, NodeDisks
from tests.support.checkpoint_simulation.world import World

# Longer than any pause that a commit waits for.
REST_SECONDS = 20


class Nodes:
    """Two prompt nodes with the real commit code, and an S3 that is quick and reliable until a test says otherwise."""

    def __init__(self, root, *, deletions=True):
        self.world, self.attempts = World(), 0
        self.disks = NodeDisks(self.world, Random(0), root, 2, lambda _: None)
        self.bucket, self.disks.deletions = self.disks.bucket, deletions
        self.bucket.latency, self.bucket.bytes_per_second, self.bucket.error_rate = 0.02, 10**9, 0
        self.bucket.on_write, self.disks.longest_pause = lambda key: None, 1.1

    def restore(self, trial=None):
        """Returns the files that the next attempt would find."""
        self.disks.restore("job", self.attempts + 1, trial, may_fall_back=trial is not None)
        first, second = map(read_folder, self.disks.folders)
        assert first == second
        return first

    def start(self, trial=None):
        self.restore(trial)
        self.attempts += 1
        self.disks.start(f"job-{self.attempts}")
        return self

    def path(self, node, name):
        (path := self.disks.folders[node] / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def date(self, path):
        os.utime(path, ns=(int(self.world.now() * 10**9),) * 2, follow_symlinks=False)

    def write(self, node, name, content=b"whole"):
        (path := self.path(node, name)).write_bytes(content)
        self.date(path)

    def replace(self, node, name, content):
        self.write(node, f"{name}.tmp", content)
        self.path(node, f"{name}.tmp").replace(self.path(node, name))

    def save(self, step, size=10):
        """Each node writes its shard. Returns the files."""
        files = {f"step-{step}/shard-{node}": (b"%d" % step).ljust(size) for node in (0, 1)}
        for node, (name, content) in enumerate(files.items()):
            self.write(node, name, content)
        return files

    def rest(self, seconds=REST_SECONDS):
        self.world.sleep(seconds)

    def end(self, ending="finished"):
        """Returns for each node whether the attempt has saved, and whether all of the node's files are committed."""
        return self.disks.finish(dict.fromkeys((0, 1), ending), [])

    def lose(self, node):
        self.disks.lose(node)
        self.disks.finish({1 - node: "crashed"}, [node])

    @property
    def plain(self):
        return self.bucket.contents(PLAIN)

    @property
    def interrupted(self):
        return self.bucket.contents("p/work/interrupted/job/")

    def close(self):
        self.world.stop(*(thread for _, _, thread in self.world._due))
