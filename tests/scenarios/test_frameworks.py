"""The recipes train on two nodes with the real frameworks and their stock resume code, and are harmed around a save."""

import contextlib
import os
import shutil
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from gpuyard.node.system import ROOT_VARIABLE
from gpuyard.sandbox.kill import kill_marked
from gpuyard.util.clock import iso_time
from tests.support.commands import eventually
from tests.support.jobs import Yard, patiently
from tests.support.profiles import LUSTRE
from tests.support.recipes import RANKS, RECIPES, SAVE_EVERY, Gates, undisturbed

full = pytest.mark.full


@dataclass(frozen=True)
class Fault:
    harm: str
    moment: str
    rank: int


def six_faults(first_rank):
    """The victims alternate, so that each moment meets both ranks."""
    return [
        Fault(harm, moment, (first_rank + row + column) % 2)
        for row, moment in enumerate(("before", "during", "after"))
        for column, harm in enumerate(("killed rank", "lost node"))
    ]


class HarmedJob:
    """One job that meets its faults in turn. Before each there is a save that is safe in S3."""

    def __init__(self, sandbox, folder, recipe, *, lustre):
        self.recipe, self.lustre = recipe, lustre
        self.gates = Gates(folder / "gates", recipe)
        # The frameworks are installed already, and pip would take seconds on every node to find that out.
        self.code = shutil.copytree(recipe.folder, folder / "code", ignore=shutil.ignore_patterns("requirements.txt"))
        self.yard = Yard(sandbox, nodes=len(RANKS), storage={"lustre": LUSTRE} if lustre else {})

    def survive(self, faults):
        steps = (2 * len(faults) + 1) * SAVE_EVERY
        saves = range(SAVE_EVERY, steps + 1, SAVE_EVERY)
        for step in saves[:-1:2]:
            self.gates.close(f"after-{step}")
        variables = (f"--env={name}={value}" for name, value in self.gates.variables.items())
        options = ("--yes", "--detach", "--file", self.code / "job.yaml", *variables)
        self.yard.gpuyard("run", "demo", *options, "--", *self.recipe.command(steps))
        expected = undisturbed(self.recipe, steps)

        self.await_gate(f"after-{saves[0]}")
        for fault, safe, harmed, following in zip(faults, saves[::2], saves[1::2], saves[2::2], strict=False):
            self.await_safe(safe)
            attempts, fallbacks = self.yard.job.attempts, self.fallbacks()
            self.bring_to(fault, safe, harmed)
            self.harm(fault)
            if following < steps:
                self.await_gate(f"after-{following}")
            else:
                self.yard.ended()
            self.assert_resumed(fault, safe, harmed)
            # Two attempts fail on half a checkpoint before the job falls back.
            if self.restores_half(fault):
                assert (self.yard.job.attempts, self.fallbacks()) == (attempts + 3, fallbacks + 1), self.report(fault)
            else:
                assert (self.yard.job.attempts, self.fallbacks()) == (attempts + 1, fallbacks), self.report(fault)

        assert self.yard.job.state == "succeeded", self.report()
        for rank, last in self.gates.latest().items():
            assert max(last.weights) == max(expected[rank]) == steps
        for each in self.gates.runs():
            assert each.weights == {step: expected[each.rank][step] for step in each.weights}

    def report(self, *about):
        return "\n".join(map(str, (*about, self.yard.job, self.yard.output())))

    def fallbacks(self):
        return self.yard.output().count("falls back")

    def wait(self, probe):
        """Looks at the job only once in a while, to notice that it has failed, since that takes the ranks' cores."""

        def often():
            for _ in range(40):
                if probe():
                    return True
                time.sleep(0.05)
            assert self.yard.job.is_live, self.report()
            return False

        eventually(often, seconds=600, pause=0)

    def await_gate(self, gate, ranks=RANKS):
        self.wait(lambda: self.gates.holds(gate, ranks))

    def on_disk(self):
        """The size and time of each file in the checkpoint folder, on whichever node it is newest."""
        folders = {Path(each.folder) for each in self.gates.latest().values()}
        found = [(str(file.relative_to(folder)), file) for folder in folders for file in folder.rglob("*")]
        files = {}
        for name, file in found:
            # A save in the background may be renaming its files.
            with contextlib.suppress(FileNotFoundError):
                if file.is_file():
                    files[name] = max(files.get(name, (0, 0)), (file.stat().st_mtime_ns, file.stat().st_size))
        return files

    def await_safe(self, step):
        """Waits until the save after this step is complete, and safe in S3."""
        self.wait(lambda: self.recipe.files(step) <= set(self.on_disk()))
        self.await_commit(step)

    def await_commit(self, step):
        """Waits until `jobs` shows all that the nodes have written of the save after this step."""

        def is_safe():
            assert self.yard.job.is_live, self.report()
            if not (checkpoint := self.yard.checkpoint):
                return False
            save = {name: file for name, file in self.on_disk().items() if name in self.recipe.files(step)}
            size = sum(size for name, (_, size) in save.items() if name.partition("/")[0] == checkpoint.name)
            # Its name and size would not tell last.ckpt from its earlier version. A checkpoint is dated by its large
            # files, and the small ones may follow in the next second.
            largest = max(size for _, size in save.values())
            written_at = max(at for at, size in save.values() if size > largest / 2) / 1e9
            return checkpoint.bytes == size and checkpoint.saved_at >= iso_time(self.yard.sandbox.clock.at(written_at))

        patiently(is_safe)

    def bring_to(self, fault, safe, harmed):
        """Lets the job go on to the fault's moment, and checks by the files that it is at that moment."""
        earlier, files = self.on_disk(), self.recipe.files(harmed)

        def written():
            return {name for name, version in self.on_disk().items() if version != earlier.get(name)}

        gate, ranks = ("during", [0]) if fault.moment == "during" else (f"{fault.moment}-{harmed}", RANKS)
        self.gates.close(gate, ranks)
        self.gates.open(f"after-{safe}")
        self.await_gate(gate, ranks)
        if fault.moment == "before":
            assert written() == set()
        elif fault.moment == "after":
            self.wait(lambda: written() == files)
        elif self.recipe.save_folder(harmed):
            assert set() < written() < files
            # The worst case is that the save has paused for so long that its half is in S3.
            if not self.lustre:
                self.await_commit(harmed)
        else:
            sizes = {name: size for name, (_, size) in self.on_disk().items()}
            assert written() == files
            assert 0 < sizes[self.recipe.gated_file] < 0.6 * earlier[self.recipe.gated_file][1]

    def harm(self, fault):
        """The gate stays shut, so the other rank writes nothing more either."""
        victim = self.gates.latest()[fault.rank]
        if fault.harm == "killed rank":
            os.kill(victim.pid, signal.SIGKILL)
        else:
            # The sandbox takes a moment to notice that an instance is terminated, in which it could still upload.
            kill_marked(ROOT_VARIABLE, victim.node)
            self.yard.terminate(Path(victim.node))

    def restores_half(self, fault):
        """Half a checkpoint is lost with its node only if its file was still open, so that it could not be uploaded."""
        was_open = self.recipe.save_folder(SAVE_EVERY) is None
        return fault.moment == "during" and not (was_open and fault.harm == "lost node" and not self.lustre)

    def assert_resumed(self, fault, safe, harmed):
        first, second = self.gates.latest().values()
        resumed = min(first.weights) - 1
        if fault.moment != "after":
            possible = {safe}
        elif fault.harm == "killed rank" or self.lustre:
            possible = {harmed}
        else:
            # The save is lost with the node, unless it was uploaded in that instant.
            possible = {safe, harmed}
        assert resumed in possible, self.report(fault)
        assert min(second.weights) - 1 == resumed, self.report(fault)
        assert first.files == second.files, self.report(fault)
        assert self.recipe.files(resumed) <= set(first.files), self.report(fault)
        # Trainer rotates its folders by their mtime, and Accelerate's own examples resume from the newest by ctime.
        if folder := self.recipe.save_folder(resumed):
            assert {order[-1] for each in (first, second) for order in (each.by_mtime, each.by_ctime)} == {folder}


def test_trainer_survives_the_loss_of_a_node_during_a_save(sandbox, tmp_path):
    HarmedJob(sandbox, tmp_path, RECIPES["trainer"], lustre=False).survive([Fault("lost node", "during", rank=1)])


@full
@pytest.mark.parametrize("storage", ["s3", "lustre"])
@pytest.mark.parametrize("name", RECIPES)
def test_a_killed_rank_and_a_lost_node_before_during_and_after_a_save(sandbox, tmp_path, name, storage):
    lustre = storage == "lustre"
    HarmedJob(sandbox, tmp_path, RECIPES[name], lustre=lustre).survive(six_faults(first_rank=int(lustre)))


@full
def test_the_recipes_run_as_they_are(sandbox):
    yard = Yard(sandbox, nodes=len(RANKS))
    last_saves = {
        "trainer": "checkpoint-200/rng_state_1.pth",
        "lightning": "last.ckpt",
        "accelerate": "epoch_4/random_states_1.pkl",
        "fsdp": "step-00000200/__1_0.distcp",
    }
    for name, file in last_saves.items():
        yard.gpuyard("run", "demo", "--yes", "--file", f"examples/{name}/job.yaml")
        eventually(lambda: file in yard.saved(name))  # noqa: B023
