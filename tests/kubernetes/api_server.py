"""A real kube-apiserver with KubeRay's CRDs, on loopback. No controller or kubelet acts on what it holds."""

import contextlib
import os
import secrets
import socket
import subprocess
from pathlib import Path

import trustme
import yaml

from tests.kubernetes.manifests import missing, program
from tests.support.processes import run, wait_until


@contextlib.contextmanager
def api_server(folder):
    """Gives `kubectl(*arguments, objects=...)`."""
    crds = sorted(Path(os.environ.get("DINFER_KUBERAY", "/nonexistent")).glob("ray.io_rayclusters.yaml"))
    if not crds:
        missing("no CRDs: set DINFER_KUBERAY to KubeRay's ray-operator/config/crd/bases")
    etcd, server, client = map(program, ("etcd", "kube-apiserver", "kubectl"))
    store, peers, port = _free_ports(3)
    authority, token, pem = trustme.CA(), secrets.token_hex(), folder / "server.pem"
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")

    def kubectl(*arguments, objects=None):
        if objects is not None:
            arguments = (*arguments, "--filename=-")
        return run(
            f"--kubeconfig={os.devnull}",  # never the user's own cluster
            f"--server=https://127.0.0.1:{port}",
            f"--certificate-authority={folder}/ca.pem",
            f"--token={token}",
            f"--cache-dir={folder}/cache",
            *arguments,
            command=client,
            input=yaml.safe_dump_all(objects or []),  # not as a List, which kubectl would check by itself
        )

    etcd_line = [
        etcd,
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls=http://127.0.0.1:{store}",
        f"--advertise-client-urls=http://127.0.0.1:{store}",
        f"--listen-peer-urls=http://127.0.0.1:{peers}",
        "--unsafe-no-fsync",
    ]
    server_line = [
        server,
        f"--etcd-servers=http://127.0.0.1:{store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--tls-cert-file={pem}",
        f"--tls-private-key-file={pem}",
        f"--token-auth-file={folder}/tokens.csv",
        f"--service-account-key-file={pem}",
        f"--service-account-signing-key-file={pem}",
        "--service-account-issuer=tests",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--disable-admission-plugins=ServiceAccount",  # only a controller would make the default one
    ]
    with _running(etcd_line, folder / "etcd.log"), _running(server_line, folder / "server.log") as process:

        def is_ready():
            assert process.poll() is None, (folder / "server.log").read_text()[-2000:]
            return _is_open(port) and not kubectl("get", "--raw=/readyz").returncode

        wait_until(is_ready, seconds=90)
        result = kubectl("create", "--validate=false", *(f"--filename={file}" for file in crds))
        assert result.returncode == 0, result.stderr
        wait_until(lambda: not kubectl("get", "rayclusters").returncode)
        yield kubectl


@contextlib.contextmanager
def _running(line, log):
    with log.open("w") as file, subprocess.Popen(line, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.kill()


def _is_open(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]
