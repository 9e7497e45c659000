"""Several hosts on this machine, with no route to anywhere else.

Each has its own address, processes, /dev/shm and folder. All that runs on them ends with them.
"""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.processes import DINFER, run

RAY = Path(sys.executable).with_name("ray")
NO_PRESTART = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
_NEW_NAMESPACES = "--net --mount --uts --pid --fork --kill-child --mount-proc".split()
_BOOT = """
    mount -t tmpfs none /dev/shm
    mount -t tmpfs none "$1"
    hostname "$2"
    ip link set lo up
    echo
    cat
"""
_CLONE_NEWNET = 0x40000000


def redis_server():
    refuse = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return shutil.which("redis-server") or refuse("no redis-server: install the package of that name")


def ray_environment(folder):
    """For `ray start`: it asks no cloud metadata address, reports no usage, and demands a token."""
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # an embedded Ray in this process will have cleared it
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
    }


class Host:
    def __init__(self, name, address, folder, cleanup):
        self.name, self.address = name, address
        self.folder = folder
        """Every host has another under this path. Commands start there."""
        self.env = {"TMPDIR": str(folder)}
        holder = self._holder = subprocess.Popen(
            ["unshare", *_NEW_NAMESPACES, "sh", "-ec", _BOOT, "sh", folder, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        cleanup.enter_context(holder)  # its input closes, also if this process is killed
        assert holder.stdout.readline(), f"{name} did not start"
        self.pid = psutil.Process(holder.pid).children()[0].pid
        self.prefix = f"nsenter --target={self.pid} --net --mount --uts --pid env --chdir={folder}".split()

    def put(self, file):
        """Copies a file or a folder to its folder, and gives its path there."""
        copy = shutil.copytree if Path(file).is_dir() else shutil.copyfile
        copy(file, f"/proc/{self.pid}/root{self.folder}/{Path(file).name}")
        return self.folder / Path(file).name

    def run(self, *command, check=True, env=None):
        result = run(*self.prefix[1:], *command, command=self.prefix[0], env=self.env | (env or {}))
        assert not (check and result.returncode), f"{command}: {result.stdout}{result.stderr}"
        return result

    def hide(self, path):
        self.run("mount", *(["-t", "tmpfs", "none"] if Path(path).is_dir() else ["--bind", os.devnull]), path)

    def kill(self, pid):
        """By the id that the process has on this host."""
        self.run("sh", "-c", 'kill -KILL "$1"', "sh", pid)

    def end(self):
        """The kernel kills every process that it has."""
        self._holder.stdin.close()
        self._holder.wait(60)

    @contextlib.contextmanager
    def running(self, *arguments, env=None):
        """`dinfer serve` or `worker`, once it is ready. `ready` is what it said, and `log()` its log."""
        line = [str(part) for part in (*self.prefix, DINFER, *arguments, "--json")]
        variables = os.environ | self.env | (env or {})
        with (
            tempfile.NamedTemporaryFile() as log,
            subprocess.Popen(line, stdout=subprocess.PIPE, stderr=log, env=variables) as outer,
        ):
            outer.log = Path(log.name).read_text
            ready = outer.stdout.readline()
            assert ready, f"{arguments} ended with {outer.wait()}: {outer.log()}"
            outer.ready = json.loads(ready)
            (outer.inner,) = psutil.Process(outer.pid).children()  # nsenter passes no signal on
            try:
                yield outer
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    outer.inner.terminate()
                try:
                    outer.wait(60)
                finally:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        outer.inner.kill()
                    print(outer.log(), file=sys.stderr)

    def start_ray(self, *options, env=None):
        """With small stores, and no process before it is needed."""
        place = f"--node-ip-address={self.address}", f"--object-store-memory={80 << 20}"
        place += ('--resources={"front": 1}',)
        self.run(RAY, "start", *place, *options, env=NO_PRESTART | {"RAY_worker_niceness": "0"} | (env or {}))

    def bytes_received(self):
        return int(Path(f"/proc/{self.pid}/net/dev").read_text().partition("eth0:")[2].split()[0])


class Hosts(list):
    def __init__(self, count, cleanup):
        self.shared = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp", prefix="")))
        (folder := self.shared / "own").mkdir()  # its path is short enough for Ray's sockets
        self._cleanup = cleanup
        self.switch = Host("switch", "198.18.0.254", folder, cleanup)
        """It reaches every host that is not cut off."""
        super().__init__(Host(f"h{k}", f"198.18.0.{k}", folder, cleanup) for k in range(1, count + 1))
        _ip(
            self.switch,
            "link add br0 type bridge",
            "link set br0 address 02:00:00:00:00:fe",  # or it is a port's, and changes when that is cut off
            f"address add {self.switch.address}/24 dev br0",
            "link set br0 up",
        )
        for host in self:
            self._plug_in(host)

    def _plug_in(self, host):
        _ip(host, f"link add eth0 type veth peer name {host.name} netns {self.switch.pid}")
        _ip(host, f"address add {host.address}/24 dev eth0", "link set eth0 up")
        _ip(self.switch, f"link set {host.name} master br0 up")

    @contextlib.contextmanager
    def losing(self, host):
        """Its processes are killed and its address goes silent. An empty host then takes its place."""
        with open(f"/proc/{host.pid}/ns/net"):  # so that its peers are told of each closed connection
            host.end()
            _ip(self.switch, f"link delete {host.name}")
        yield
        new = self[self.index(host)] = Host(host.name, host.address, host.folder, self._cleanup)
        new.env = host.env
        self._plug_in(new)

    def form_ray(self, members, *head_options):
        """A real `ray start` on each, with the first as the head. Gives the cluster's address."""
        shared = ray_environment(self.shared)
        for host in (self.switch, *self):
            host.env |= shared
        head, *others = members
        head.start_ray("--head", "--include-dashboard=false", *head_options)
        address = f"{head.address}:6379"
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda host: host.start_ray(f"--address={address}"), others))
        return address

    @contextlib.contextmanager
    def cutting_off(self, host):
        """Its packets vanish, and it is told nothing."""
        _ip(self.switch, f"link set {host.name} nomaster")
        try:
            yield
        finally:
            _ip(self.switch, f"link set {host.name} master br0")

    def forward(self, address):
        """An address on this process's loopback that leads to `address` among the hosts."""
        host, _, port = address.rpartition(":")
        listener = self._cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._cleanup.callback(listener.shutdown, socket.SHUT_RDWR)

        def accept():
            with open(f"/proc/{self.switch.pid}/ns/net") as network:  # only this thread goes there
                assert ctypes.CDLL(None).setns(network.fileno(), _CLONE_NEWNET) == 0
            with contextlib.suppress(OSError):
                while True:
                    near = listener.accept()[0]
                    threading.Thread(target=_relay, args=(near, (host, int(port))), daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def isolated_hosts(count):
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    if not tools or run(*_NEW_NAMESPACES, "ip", "link", "add", "type", "veth", command="unshare").returncode:
        pytest.skip("cannot make namespaces: that needs Linux, root, util-linux and iproute2")
    with contextlib.ExitStack() as cleanup:
        yield Hosts(count, cleanup)


def _ip(host, *commands):
    """From outside the host's own processes, whose ids are not this one's."""
    line = ["nsenter", f"--target={host.pid}", "--net", "ip", "-batch", "-"]
    subprocess.run(line, input="\n".join(commands), text=True, check=True, timeout=30)


def _relay(near, target):
    def copy(source, sink):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    with near, contextlib.suppress(OSError), socket.create_connection(target, 5) as far:
        far.settimeout(None)
        back = threading.Thread(target=copy, args=(far, near), daemon=True)
        back.start()
        copy(near, far)
        back.join()
