"""`shell`, `forward` and `ssh-config` against the sandbox's nodes, with the real ssh, sshd and rsync."""

import contextlib
import http.client
import http.server
import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gpuyard.hardware.catalog import catalog
from gpuyard.node.sensors import Sensors
from gpuyard.node.system import System
from gpuyard.operations import ssh
from gpuyard.operations.forward import MAX_CONNECTIONS
from gpuyard.state.records import NodeReport
from gpuyard.util.errors import OperationError
from tests.support.accounts import fault, without_schedule
from tests.support.audit import audited_sandbox
from tests.support.commands import eventually, run
from tests.support.jobs import SMALL_TYPE, Yard

AWKWARD_WORDS = ["two words", "", "$HOME", "it's", '"', "a\nb", "*", "%h", "--node", "; exit 3", "\\", "\u640d\u5931"]
BINARY = bytes(range(256)) * 1000 + b"\n~.\r\n"


class Connected(Yard):
    """A pool of two nodes, which are ranked by their ids while no job runs."""

    def await_nodes(self):
        def ready():
            reports = [self.report(node) for node in self.nodes] if (self.sandbox.folder / "nodes").exists() else []
            return sum(bool(report) and report.status == "ready" for report in reports) == 2

        eventually(ready)

    def report(self, node):
        return self.clients.table.get(NodeReport, node.name)

    def configure_ssh(self, file, **variables):
        file.write_text(run("gpuyard", "ssh-config", "demo", env=self.sandbox.environment | variables).stdout)
        return file

    def ssh(self, config, *words, **options):
        return run("ssh", "-F", config, *words, env=self.sandbox.environment, **options)

    @contextlib.contextmanager
    def forward(self, port, *options):
        """Yields the command's process and its local port."""
        with self.start("forward", "demo", port, "--local-port", 0, *options) as process:
            try:
                line = process.stderr.readline()
                assert line.startswith("Forwarding"), line + process.stderr.read()
                yield process, int(re.search(r"127\.0\.0\.1:(\d+)", line)[1])
            finally:
                process.terminate()


@pytest.fixture(scope="module")
def yard():
    with audited_sandbox(pace=4) as sandbox:
        pool = {"instance_type": SMALL_TYPE, "nodes": 2}
        yard = Connected(sandbox, edit=without_schedule, compute=pool)
        yard.gpuyard("up", "demo", "--yes")
        yard.await_nodes()
        yield yard


@pytest.fixture
def web_server():
    """The port of a server that answers with the request's path. The nodes share this computer's loopback."""

    class Echo(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.path.encode() + BINARY)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def fetch(port, path):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=120) as response:
        return response.read()


def sensors_of(node):
    return Sensors(System(node))


def test_a_command_has_its_arguments_streams_and_status_as_if_it_ran_here(yard):
    node = yard.nodes[1]
    (node / "etc/profile.d/noisy.sh").write_text("echo welcome; read -r line\n")
    script = 'printf "%s|" "$GPUYARD_POOL" "$PWD" "$@"; cat; echo problem >&2; exit 42'
    command = ["gpuyard", "shell", "demo", "--node", "1", "--", "sh", "-c", script, "sh", *AWKWARD_WORDS]
    done = subprocess.run(command, env=yard.sandbox.environment, input=BINARY, capture_output=True, check=False)
    (node / "etc/profile.d/noisy.sh").unlink()
    assert (done.stderr, done.returncode) == (b"welcome\nproblem\n", 42)
    assert done.stdout == "|".join(["main", f"{node}/home/gpuyard", *AWKWARD_WORDS, ""]).encode() + BINARY
    eventually(lambda: yard.report(node).why == "a new SSH connection")


def test_a_nodes_gpu_uses_no_more_memory_than_its_type_has(yard):
    (used,) = eventually(lambda: yard.report(yard.nodes[0]).gpu_memory_mib)
    assert 0 < used <= catalog().types[SMALL_TYPE].gpu_memory_mib


def test_a_shell_is_the_jobs_users_login_shell(yard):
    output = yard.gpuyard("shell", "demo", stdin="echo $USER in $GPUYARD_POOL at $PWD").stdout
    assert f"gpuyard in main at {yard.nodes[0]}/home/gpuyard\n" in output


def test_a_forward_carries_pages_and_reports_only_new_requests_as_use(yard, web_server):
    node = yard.nodes[0]
    with yard.forward(web_server) as (process, port):
        (marker,) = (node / "run/gpuyard/connections").glob("[0-9]*")
        os.utime(marker, (0, 0))
        assert fetch(port, "/api/kernels?1000") == b"/api/kernels?1000" + BINARY
        # The page can arrive before the node has touched the marker, and the marker's creation alone gives this report.
        eventually(lambda: marker.stat().st_mtime)
        eventually(lambda: yard.report(node).why == "use of a forwarded port")
        os.utime(marker, (0, 0))
        with ThreadPoolExecutor(4) as threads:
            pages = list(threads.map(lambda time: fetch(port, f"/api/kernels?{time}"), range(1001, 1021)))
        assert pages == [f"/api/kernels?{time}".encode() + BINARY for time in range(1001, 1021)]
        assert marker.stat().st_mtime == 0
        fetch(port, "/notebook")
        eventually(lambda: marker.stat().st_mtime)
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("", 0)
    eventually(lambda: not marker.exists())


def test_rsync_works_through_the_configuration_without_the_shells_path(yard, tmp_path):
    keys = tmp_path / "it's 100% odd #1"
    config = yard.configure_ssh(tmp_path / "config", GPUYARD_SSH_DIR=str(keys))
    # Neither a module nor a file with the cluster's name in the user's folder may be taken for gpuyard's own.
    (tmp_path / "demo").write_bytes(BINARY)
    (tmp_path / "gpuyard.py").write_text("raise SystemExit(9)")
    editors = {name: value for name, value in yard.sandbox.environment.items() if "ACCESS_KEY" in name}
    editors |= {"PATH": "/usr/bin:/bin", "AWS_EC2_METADATA_DISABLED": "true"}
    run("rsync", "-e", f"ssh -F {config}", "demo", "demo.main.1:copy", env=editors, cwd=tmp_path)
    assert (yard.nodes[1] / "home/gpuyard/copy").read_bytes() == BINARY
    assert keys.stat().st_mode & 0o077 == 0


@pytest.mark.full
def test_the_admins_shell_is_ssm_users_and_the_admins_command_is_roots(yard):
    assert "ssm-user\n" in yard.gpuyard("shell", "demo", "--admin", stdin="echo $USER").stdout
    assert yard.gpuyard("shell", "demo", "--admin", "--", "printenv", "USER").stdout == "root\n"


@pytest.mark.full
def test_a_command_that_does_not_exist_ends_as_in_a_shell(yard):
    assert "-ls | wc: not found" in yard.gpuyard("shell", "demo", "--", "-ls | wc", expect=127).stderr


@pytest.mark.full
def test_at_a_terminal_ctrl_c_reaches_the_command(yard):
    keyboard, terminal = pty.openpty()
    script = 'trap "exit 9" INT; test -t 0 && echo waiting; sleep 100 & wait'
    command = ["gpuyard", "shell", "demo", "--", "bash", "-c", script]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with (
        subprocess.Popen(command, env=yard.sandbox.environment, **streams) as process,
        os.fdopen(keyboard, "r+b", 0) as user,
    ):
        os.close(terminal)
        assert user.readline() == b"waiting\r\n"
        user.write(b"\x03")
        assert process.wait() == 9


@pytest.mark.full
def test_connections_that_begin_together_share_one_key_and_leave_other_keys_alone(yard, tmp_path):
    authorized = yard.nodes[0] / "home/gpuyard/.ssh/authorized_keys"
    authorized.parent.mkdir(parents=True, exist_ok=True)
    authorized.write_text("ssh-ed25519 EXPIRED gpuyard-until 1000\n\nssh-ed25519 OWN laptop")
    config = yard.configure_ssh(tmp_path / "config", GPUYARD_SSH_DIR=str(tmp_path / "keys"))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda n: yard.ssh(config, "demo", "echo", n).stdout, range(4))) == [
            f"{n}\n" for n in range(4)
        ]
    empty, own, *ours = authorized.read_text().splitlines()
    assert (empty, own) == ("", "ssh-ed25519 OWN laptop")
    assert (len(ours), len({line.split()[2] for line in ours})) == (4, 1)


@pytest.fixture
def here(yard, monkeypatch, tmp_path):
    """Puts the test's own process into the sandbox, with a key that no node has seen."""
    monkeypatch.setenv("PATH", yard.sandbox.environment["PATH"])
    monkeypatch.setenv("GPUYARD_SSH_DIR", str(tmp_path))


def connect(yard, expect, meanwhile=lambda: None):
    program = ssh.ssh_program(yard.aws, yard.nodes[0].name, user="gpuyard", flags=[], script="true")
    meanwhile()
    return run(*program.words, env=os.environ | program.variables, expect=expect).stderr


@pytest.mark.full
def test_sshd_refuses_a_key_whose_time_is_over(yard, here, monkeypatch):
    monkeypatch.setattr(ssh, "KEY_SECONDS", -2)
    assert "Permission denied" in connect(yard, expect=255)


@pytest.mark.full
def test_ssh_refuses_a_host_with_another_key_than_run_command_gave(yard, here):
    folder = ssh.KeyFolder.from_environment()
    errors = connect(yard, 255, lambda: folder.trust("us-east-1", yard.nodes[0].name, [folder.public_key()]))
    assert "Host key verification failed" in errors


@pytest.mark.full
@pytest.mark.parametrize(
    ("file", "words"),
    [("sandbox/has-passwd", "it has no user gpuyard yet"), ("etc/ssh/ssh_host_ed25519_key.pub", "its image has no")],
)
def test_a_node_that_cannot_take_a_login_says_why(yard, here, file, words):
    connect(yard, expect=0)
    aside = (yard.nodes[0] / file).rename(yard.nodes[0] / "aside")
    try:
        with pytest.raises(OperationError, match=rf"^{yard.nodes[0].name}: {words}.*\.$"):
            connect(yard, expect=0)
    finally:
        aside.rename(yard.nodes[0] / file)


@pytest.mark.full
def test_the_node_counts_what_an_ssh_connection_brings_and_not_what_it_takes(yard, tmp_path, monkeypatch):
    node, config = yard.nodes[1], yard.configure_ssh(tmp_path / "config")
    monkeypatch.setenv("GPUYARD_ROOT", str(node))
    monkeypatch.setenv("PATH", f"{node}/sandbox/bin:{os.environ['PATH']}")
    command = ["ssh", "-F", config, "demo.main.1", "head -c 1000000 /dev/zero; cat"]
    with subprocess.Popen(command, env=yard.sandbox.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as link:
        link.stdout.read(1_000_000)
        (before,) = sensors_of(node).ssh_bytes_received().values()
        assert before < 20_000
        for _ in range(60):
            link.stdin.write(bytes(20_000))
            link.stdin.flush()
            link.stdout.read(20_000)
        (after,) = sensors_of(node).ssh_bytes_received().values()
        assert 1_200_000 < after - before < 1_250_000
        link.stdin.close()


@pytest.mark.full
def test_a_forward_says_once_that_nothing_answers_and_limits_its_connections(yard):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        with yard.forward(server.getsockname()[1]) as (process, port), contextlib.ExitStack() as clients:
            for _ in range(3):
                with pytest.raises(OSError, match=r"closed connection|reset"):
                    fetch(port, "/")
            assert process.stderr.readline().startswith(f"Nothing answered on port {server.getsockname()[1]} of i-")
            server.listen(2 * MAX_CONNECTIONS)
            for _ in range(MAX_CONNECTIONS + 1):
                clients.enter_context(socket.create_connection(("127.0.0.1", port)))
            assert f"takes {MAX_CONNECTIONS} connections" in process.stderr.readline()
            process.terminate()
            assert (process.stderr.read(), process.wait()) == ("", 0)


@pytest.mark.full
def test_a_forward_that_is_killed_leaves_no_process(yard, web_server):
    with yard.forward(web_server) as (process, _):
        children = psutil.Process(process.pid).children(recursive=True)
        socket_file = next(word for word in children[0].cmdline() if "/forward:" in word).partition(":")[0]
        process.kill()

    def is_gone(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    eventually(lambda: all(map(is_gone, children)))
    shutil.rmtree(socket_file.removesuffix("/forward"))


@pytest.mark.full
@pytest.mark.parametrize(
    ("host", "words"), [("demo.main.2", "is not one running node"), ("demo.gone.0", "Replace its configuration")]
)
def test_a_host_name_that_is_out_of_date_is_explained(yard, host, words):
    assert words in yard.gpuyard("ssh-config", "demo", "--proxy", host, expect=2).stderr


@pytest.mark.full
def test_a_lost_node_ends_a_forward_and_its_host_name_leads_to_its_successor(yard, tmp_path, web_server):
    config = yard.configure_ssh(tmp_path / "config")
    homes = {yard.ssh(config, f"demo.main.{rank}", "pwd").stdout for rank in range(2)}
    with fault(yard.sandbox, "hold/boot"):
        with yard.forward(web_server) as (process, _):
            for node in yard.nodes:
                yard.terminate(node)
            assert "has ended. Check the node" in process.stderr.read()
            assert process.wait() == 1
        eventually(lambda: len(yard.clients.groups.find_all()[0].instances) == 2)
        for command in ([], ["--", "true"]):
            assert "is not connected to Systems Manager" in yard.gpuyard("shell", "demo", *command, expect=1).stderr
    yard.await_nodes()
    done = yard.ssh(config, "demo.main.0", "pwd")
    assert (done.stdout, done.stderr) == (f"{yard.nodes[0]}/home/gpuyard\n", "")
    assert done.stdout not in homes


@pytest.mark.full
def test_work_over_ssh_keeps_a_pool_and_open_connections_that_only_poll_do_not(tmp_path, web_server):
    with audited_sandbox(pace=20) as sandbox:
        yard = Connected(sandbox, nodes=2, teardown={"idle_after": "10m"})
        yard.await_nodes()
        node, config = yard.nodes[1], yard.configure_ssh(tmp_path / "config")
        command = ["ssh", "-F", config, "demo.main.1", "cat >/dev/null"]
        with (
            yard.forward(web_server) as (forward, port),
            subprocess.Popen(command, env=sandbox.environment, stdin=subprocess.PIPE, bufsize=0) as editor,
        ):

            def send(size):
                """One round of traffic on both connections. Returns whether they are still open."""
                with contextlib.suppress(OSError, http.client.HTTPException):
                    editor.stdin.write(bytes(size))
                    fetch(port, "/api/kernels")
                return forward.poll() is None and editor.poll() is None

            eventually(lambda: yard.report(node).why == "a new SSH connection")
            eventually(lambda: send(500) and yard.report(node).idle_seconds > 5 * 60)
            eventually(lambda: send(20_000) and yard.report(node).why == "work over SSH")
            worked_at = sandbox.clock.now()
            eventually(lambda: not send(500), seconds=400)
            assert sandbox.clock.now() - worked_at > 9 * 60
            editor.wait()
        assert "idle" in yard.wait_for("demo", "parked")["pools"][0]["decision"]["reason"]
