"""Moves one large file and 10,000 small ones both ways, beside rclone and the AWS CLI, against MinIO over TLS.

Each figure is that of a whole command, with its start and its listing. It needs Linux and micromamba.
"""

import contextlib
import filecmp
import functools
import math
import os
import resource
import select
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import boto3
import psutil

from scripts.bench_transfers_servers import discard_uploads, relay, serving
from tests.support.minio import conda_program, minio

MIB = 2**20
ROUNDS, DELAY_SECONDS, LARGE_NODE_CORES = 5, 0.02, 192
SPEED_TARGET, MEMORY_TARGET_MIB, SCALING_TARGET = 0.8, 512, 1.2
# The number of files and their size. The runs with a delay use the shorter sets, to save time.
SETS = {"large": (1, 2048 * MIB), "small": (10_000, 16 * 1024)}
SHORT_SETS = {"large-short": (1, 1024 * MIB), "small-short": (4000, 16 * 1024)}

# rclone is spared every request and every hash that it can do without, so it checks less than gpuyard does.
RCLONE_OPTIONS = [
    *("--config=/dev/null", "--s3-provider=Minio", "--s3-env-auth", "--disable-http2", "--retries=1", "--inplace"),
    *("--transfers=64", "--s3-upload-concurrency=8", "--s3-chunk-size=16M", "--multi-thread-streams=8"),
    *("--no-check-dest", "--s3-no-check-bucket", "--use-server-modtime", "--s3-disable-checksum", "--ignore-checksum"),
]
AWS_CLI_SETTINGS = {
    "AWS CLI": ["preferred_transfer_client=classic", "max_concurrent_requests=16", "multipart_chunksize=16MB"],
    "AWS CLI, CRT": ["preferred_transfer_client=crt", "multipart_chunksize=16MB"],
}


@dataclass(frozen=True)
class Run:
    """What a command took. Its memory is the peak of the sum of its processes' resident sizes."""

    seconds: float
    cpu_seconds: float
    busiest_cpu_seconds: float
    memory_mib: float


def measure(command, variables, limit=math.inf):
    """Runs a command, and stops it after `limit` seconds, in which case its time is infinite."""
    began, memory, busiest = time.monotonic(), 0, 0
    cpu_before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with psutil.Popen(command, env=variables) as process, os.fdopen(os.pidfd_open(process.pid)) as ended:
        while not select.select([ended], [], [], 0.1)[0]:
            if time.monotonic() - began > limit:
                process.kill()
                return Run(math.inf, 0, 0, 0)
            with contextlib.suppress(psutil.NoSuchProcess):
                # A child that has yet to exec shares its parent's memory.
                family = [process, *(each for each in process.children() if each.cmdline() != process.cmdline())]
                memory = max(memory, sum(each.memory_info().rss for each in family))
                busiest = max(busiest, *(sum(each.cpu_times()[:2]) for each in family))
        seconds = time.monotonic() - began
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Run(seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before, busiest, memory / MIB)


class Bench:
    """The files, the server's folder and the clients."""

    def __init__(self, folder, variables):
        self.folder, self.variables = folder, os.environ | variables
        self.rclone, self.aws = conda_program("rclone=1.73.3", "rclone"), conda_program("awscli=2.36.47", "aws")
        for name, settings in AWS_CLI_SETTINGS.items():
            (folder / name).write_text("[default]\ns3 =\n" + "".join(f"  {each}\n" for each in settings))

    @contextlib.contextmanager
    def files(self, name, count, size):
        (source := self.folder / name).mkdir()
        for index in range(count):
            with (source / str(index)).open("wb") as file:
                file.writelines(os.urandom(min(size, MIB)) for _ in range(0, size, MIB))
        yield
        for each in (source, self.folder / "minio/data/bench" / name):
            shutil.rmtree(each)

    def run(self, client, name, direction, url, *, limit=math.inf, before=(), after=()):
        """An upload of gpuyard's stays as the set's objects, so a download that is compared checks both."""
        stored = f"s3://bench/{name if client == 'gpuyard' or direction == 'down' else 'rival'}"
        source, target = (self.folder / name, stored) if direction == "up" else (stored, self.folder / "down/files")
        written = self.folder / ("down" if direction == "down" else stored.replace("s3://", "minio/data/"))
        for each in (written, self.folder / "minio/data/bench/rival", *self.folder.glob("minio/data/.*/multipart/*")):
            shutil.rmtree(each, ignore_errors=True)
        variables = self.variables | {"AWS_ENDPOINT_URL": url}
        if client == "gpuyard":
            command = [*before, sys.executable, "-m", "scripts.bench_transfers_client", source, target, *after]
        elif client == "rclone":
            command = [self.rclone, "copy", *(str(each).replace("s3://", ":s3:") for each in (source, target))]
            command += [*RCLONE_OPTIONS, f"--s3-endpoint={url}", f"--ca-cert={variables.pop('AWS_CA_BUNDLE')}"]
            command += ["--s3-no-head" if direction == "up" else "--s3-no-head-object"]
        else:
            variables["AWS_CONFIG_FILE"] = str(self.folder / client)
            command = [self.aws, "s3", "cp", "--recursive", "--only-show-errors", source, target]
        return measure(command, variables, limit)

    def check_download(self, name):
        names = [file.name for file in (self.folder / name).iterdir()]
        if filecmp.cmpfiles(self.folder / name, self.folder / "down/files", names, shallow=False)[0] != names:
            sys.exit(f"The files of the set {name} have not come back as they were.")


def compare(bench, name, direction, url):
    """Prints gpuyard beside the fastest rival, and returns whether it meets the targets."""
    ours, first = [bench.run("gpuyard", name, direction, url)], {}
    if direction == "down":
        bench.check_download(name)
    for client in ("rclone", *AWS_CLI_SETTINGS):
        # A rival is stopped once it is slower than another.
        limit = min((run.seconds for run in first.values()), default=math.inf)
        first[client] = bench.run(client, name, direction, url, limit=limit)
    rival = min(first, key=lambda client: first[client].seconds)
    theirs = [first[rival]]
    for _ in range(ROUNDS - 1):
        ours.append(bench.run("gpuyard", name, direction, url))
        theirs.append(bench.run(rival, name, direction, url))
    ratio = statistics.median(b.seconds / a.seconds for a, b in zip(ours, theirs, strict=True))
    print(f"    {direction:5} {ratio:.2f} x   gpuyard {summary(ours)}   {rival} {summary(theirs)}", flush=True)
    return ratio >= SPEED_TARGET and max(run.memory_mib for run in ours) < MEMORY_TARGET_MIB


def summary(runs):
    seconds, cpu = statistics.median(run.seconds for run in runs), statistics.median(run.cpu_seconds for run in runs)
    return f"{seconds:4.1f} s, {cpu:4.1f} s of CPU, {max(run.memory_mib for run in runs):3.0f} MiB"


def as_on_a_large_node(bench, name, direction, url):
    """Starts as many processes and connections as a node ever has, on the cores that there are."""
    run = bench.run("gpuyard", name, direction, url, after=[str(LARGE_NODE_CORES)])
    share = run.busiest_cpu_seconds / run.cpu_seconds
    print(
        f"    {direction:5} as on {LARGE_NODE_CORES} cores: {run.memory_mib:.0f} MiB, {share:.0%} of CPU in one process"
    )
    return run.memory_mib < MEMORY_TARGET_MIB


def scaling(bench, name):
    """MinIO needs as much CPU time as a client, and would hide how that scales. So these uploads are discarded."""
    cores = sorted(os.sched_getaffinity(0))
    with serving(discard_uploads) as port:
        run = functools.partial(bench.run, "gpuyard", name, "up", f"http://127.0.0.1:{port}")
        one_core = ["taskset", "--cpu-list", str(cores[0])]
        ratio = statistics.median(run(before=one_core).seconds / run().seconds for _ in range(ROUNDS))
    print(f"    up    {ratio:.2f} x as fast on {len(cores)} cores as on one (at least {SCALING_TARGET}), into a sink")
    return ratio >= SCALING_TARGET


def main():
    # A disk's speed would be the same limit for every client.
    in_memory = "/dev/shm" if shutil.disk_usage("/dev/shm").free > 10 * 1024 * MIB else None
    met = []
    with tempfile.TemporaryDirectory(dir=in_memory) as scratch, minio(Path(scratch, "minio")) as variables:
        os.environ.update(variables)
        boto3.client("s3").create_bucket(Bucket="bench")
        bench, url = Bench(Path(scratch), variables), variables["AWS_ENDPOINT_URL"]
        print(f"Transfers, against the fastest rival (at least {SPEED_TARGET} x, and under {MEMORY_TARGET_MIB} MiB)")
        print(f"Each ratio is the median of {ROUNDS} pairs of runs.")
        for name, (count, size) in SETS.items():
            print(f"  {count:,} x {size // 1024:,} KiB")
            with bench.files(name, count, size):
                met.append(scaling(bench, name))
                met += [compare(bench, name, direction, url) for direction in ("up", "down")]
                met += [as_on_a_large_node(bench, name, direction, url) for direction in ("up", "down")]
        with serving(functools.partial(relay, int(url.rpartition(":")[2]), DELAY_SECONDS)) as port:
            for name, (count, size) in SHORT_SETS.items():
                print(f"  {count:,} x {size // 1024:,} KiB, with {DELAY_SECONDS * 1000:.0f} ms added to each request")
                with bench.files(name, count, size):
                    met += [compare(bench, name, each, f"https://127.0.0.1:{port}") for each in ("up", "down")]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
