"""`dinfer serve` with its own embedded Ray, from start to end."""

import ipaddress
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import dinfer
from tests.support.models import floats, minilm, onnx_file
from tests.support.processes import DINFER, ROOT, is_alive, loopback_only, run, running, wait_until

CHAIN = "(float[n] x) => (float[n] y) { a = Neg(x) y = Abs(a) }"


@pytest.fixture
def scratch():
    """Folders for a server's shared memory, temporary files and home, short enough for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="") as folder:
        names = {"DINFER_SHARED_MEMORY": "shm", "TMPDIR": "tmp", "HOME": "home"}
        env = {variable: f"{folder}/{name}" for variable, name in names.items()}
        for path in env.values():
            os.mkdir(path)
        yield env


def left_in(scratch):
    return [path for folder in scratch.values() for path in Path(folder).iterdir()]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
def test_a_signal_leaves_no_process_and_no_shared_memory(tmp_path, scratch, ending):
    arguments = "serve", onnx_file(tmp_path, CHAIN), "--stages", 2, "--replicas", 1, "--grpc-port", 0
    with running(*arguments, env=scratch, start_new_session=True, stderr=subprocess.PIPE) as server:
        with dinfer.Client(server.address) as client:
            np.testing.assert_array_equal(client.infer("model", {"x": floats(9999)})["y"], abs(floats(9999)))
        family = psutil.Process(server.pid).children(recursive=True)
        assert len(family) > 5
        assert {process.nice() for process in family if is_alive(process)} == {os.nice(0)}
        assert list(Path(scratch["DINFER_SHARED_MEMORY"]).glob("*/1"))
        os.killpg(server.pid, ending)  # as a terminal does
        if ending == signal.SIGKILL:
            wait_until(lambda: not any(map(is_alive, family)))
        else:
            assert server.wait(60) == 0
            assert "Traceback" not in server.stderr.read()
    assert not list(filter(is_alive, family))
    assert not left_in(scratch)


def test_ctrl_c_while_ray_is_starting(tmp_path, scratch):
    command = [DINFER, "serve", onnx_file(tmp_path, CHAIN), "--grpc-port", "0"]
    with subprocess.Popen(command, env=os.environ | scratch, stderr=subprocess.PIPE, text=True) as server:
        family = wait_until(
            lambda: (found := psutil.Process(server.pid).children(recursive=True))[1:] and found
        )
        server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.communicate(timeout=100)[1]
    assert not list(filter(is_alive, family))
    assert not left_in(scratch)


def test_a_mistake_that_is_found_while_ray_starts_leaves_nothing_of_it(tmp_path, scratch):
    script = """if True:
        import sys, time, psutil, dinfer
        from dinfer.serving.coordinator import server

        def wait_for_the_raylet(*arguments, real=server.open_repository):
            while not any(each.name() == "raylet" for each in family):
                time.sleep(0.05)
                family[:] = psutil.Process().children(recursive=True)
            return real(*arguments)

        family, server.open_repository = [], wait_for_the_raylet
        try:
            dinfer.serve(sys.argv[1])
        except dinfer.Error as error:
            print(error, *(each.pid for each in family), sep="\\n")
    """
    first, *rest = *loopback_only(), sys.executable, "-c", script, tmp_path / "absent.onnx"
    error, *pids = run(*rest, command=first, env=scratch).stdout.splitlines()
    assert "absent.onnx" in error
    assert not [pid for pid in map(int, pids) if psutil.pid_exists(pid) and is_alive(psutil.Process(pid))]
    assert not left_in(scratch)


def test_a_taken_port_is_a_clear_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for command in (
            ["serve", onnx_file(tmp_path, CHAIN), "--grpc-port", port],
            ["worker", "-c", "mock", "--listen", f"127.0.0.1:{port}"],
        ):
            result = run(*command)
            assert (result.returncode, result.stderr.count("\n")) == (1, 1)
            assert f"Cannot listen on 127.0.0.1:{port}: address already in use" in result.stderr


def test_the_embedded_ray_listens_and_connects_on_loopback_only(tmp_path, scratch):
    """This runs the demo, which with no hub must also build its own model."""
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    trace = tmp_path / "trace"
    watched = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto,sendmmsg", "-o", trace]
    first, *rest = *loopback_only(), *watched, "env", "-u", "ORT_DISABLE_TELEMETRY", sys.executable
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    result = run(*rest, ROOT / "examples" / "demo.py", command=first, env=scratch | offline)
    assert result.returncode == 0, result.stderr
    assert "With no access to the hub" in result.stdout
    assert float(re.search(r"unsplit onnxruntime: (\S+)", result.stdout)[1]) < 1e-5

    calls = re.findall(
        r'(bind|connect|send\w+)\(.*?htons\((\d+)\).*?inet_(?:addr|pton)\([^"]*"([^"]+)"', trace.read_text()
    )
    assert {"bind", "connect"} <= {call for call, _, _ in calls}
    addresses = {ipaddress.ip_address(address.removeprefix("::ffff:")) for _, _, address in calls}
    assert [address for address in addresses if not address.is_loopback] == []
    assert "53" not in {port for _, port, _ in calls}  # a resolver may be on loopback too


def test_a_forked_child_or_a_stopped_ray_does_not_keep_a_server_from_closing(tmp_path, scratch):
    script = """if True:
        import os, sys, dinfer, ray
        server = dinfer.serve(sys.argv[1], replicas=1)
        ray.shutdown()
        try:
            dinfer.serve(sys.argv[1])
        except dinfer.Error as error:
            print(error)
        held, release = os.pipe()
        if not os.fork():
            os.read(held, 1)
            os._exit(0)
        server.close()
        os.write(release, b".")
    """
    first, *rest = *loopback_only(), sys.executable, "-c", script, onnx_file(tmp_path, CHAIN)
    result = run(*rest, command=first, env=scratch)
    assert (result.returncode, "Close that server first" in result.stdout) == (0, True), result.stderr
    assert not left_in(scratch)


def test_the_demo_finds_that_like_sentences_are_alike():
    minilm()
    result = run(ROOT / "examples" / "demo.py", command=sys.executable)
    assert result.returncode == 0, result.stderr
    cat = [float(value) for value in re.search(r"(?m)^1\. The cat.*\. (.*)", result.stdout)[1].split()]
    assert cat[0] == 1 > cat[1] > 0.5 > max(cat[2:])
    assert float(re.search(r"unsplit onnxruntime: (\S+)", result.stdout)[1]) < 1e-4
