"""Times the offline commands against the smallest CDK app there is, one bucket, and `synth` against itself.

With `--against COMMIT` it also compares `synth` with that commit's, which runs on the same installed libraries.
"""

import argparse
import contextlib
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

PROFILE = "profiles/p5-pretrain.yaml"
ROUNDS = 5
ONE_BUCKET = """
import aws_cdk as cdk
from aws_cdk import aws_s3
app = cdk.App()
aws_s3.Bucket(cdk.Stack(app, "one"), "Bucket")
app.synth()
"""
# Each target is a command, the command that it is measured against, and the highest ratio.
TARGETS = [
    ("validate", "one bucket", 0.1),
    ("cost", "one bucket", 0.1),
    ("advise", "one bucket", 0.1),
    ("synth", "one bucket", 2.0),
    ("synth --no-validation", "synth", 0.45),
    ("synth of ten profiles", "synth", 3.0),
]
# Two runs of the same code differ by a few percent.
NO_SLOWER = 1.05
MEMORY_TARGET_MIB = 1024


def seconds(command):
    """The elapsed time, and the CPU time of the command and its children, which a busy machine disturbs less."""

    def now():
        return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start = now()
    subprocess.run(command, check=True, capture_output=True)
    return [after - before for before, after in zip(start, now(), strict=True)]


def peak_mib(command):
    """The highest sum over the whole process tree: gpuyard, the CDK app and its Node.js processes."""
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
        time.sleep(0.05)
    return peak / 2**20


def ten_profiles(folder):
    """Copies of the profile, each with a name of its own."""
    files = [Path(folder, f"cluster-{number}.yaml") for number in range(10)]
    for file in files:
        file.write_text(re.sub(r"(?m)^name: .*", f"name: {file.stem}", Path(PROFILE).read_text()))
    return files


def gpuyard_of(commit, folder):
    """The command that runs an earlier commit's gpuyard."""
    archive = subprocess.check_output(["git", "archive", commit, "src", "constructs", "stacks"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    path = os.pathsep.join(f"{folder}/{part}" for part in ("src", "constructs", "stacks"))
    return ["env", f"PYTHONPATH={path}", "gpuyard"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT")
    earlier, targets = parser.parse_args().against, list(TARGETS)
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "one bucket": ["env", f"CDK_OUTDIR={folder}/bucket", sys.executable, "-P", "-c", ONE_BUCKET],
            "validate": ["gpuyard", "validate", PROFILE],
            "cost": ["gpuyard", "cost", PROFILE, "--compare"],
            "advise": ["gpuyard", "advise", "--params", "70B"],
            "synth": ["gpuyard", "synth", PROFILE, "--out", f"{folder}/cluster"],
            "synth --no-validation": ["gpuyard", "synth", PROFILE, "--no-validation", "--out", f"{folder}/quick"],
            "synth of ten profiles": ["gpuyard", "synth", *ten_profiles(folder), "--out", f"{folder}/ten"],
        }
        if earlier:
            commands[earlier] = [*gpuyard_of(earlier, folder), "synth", PROFILE, "--out", f"{folder}/earlier"]
            targets.append(("synth", earlier, NO_SLOWER))
        # Interleaved, so that a busy moment slows all alike. The first round only warms the caches.
        rounds = [{name: seconds(command) for name, command in commands.items()} for _ in range(ROUNDS + 1)]
        memory = {name: peak_mib(commands[name]) for name in ("synth", "synth of ten profiles")}
    elapsed, cpu = (
        {name: statistics.median(each[name][kind] for each in rounds[1:]) for name in commands} for kind in (0, 1)
    )
    print(f"Start-up, median of {ROUNDS}, against a CDK app with one bucket ({elapsed['one bucket']:.2f} s)")
    met = [memory["synth"] < MEMORY_TARGET_MIB]
    for name, base, target in targets:
        ratio = elapsed[name] / elapsed[base]
        met.append(ratio <= target)
        print(f"  {name:<21} {ratio:.3f} x {base:<10}  (at most {target}; in CPU time {cpu[name] / cpu[base]:.3f})")
    print(f"  {'synth':<21} {memory['synth']:.0f} MiB  (under {MEMORY_TARGET_MIB})")
    print(f"  synth of ten profiles {memory['synth of ten profiles']:.0f} MiB")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
