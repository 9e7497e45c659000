"""Real commands with tokens, and mutual TLS on every connection."""

import contextlib
import json
import secrets
import socket
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
import trustme

import dinfer
from dinfer.runtime.wire.tokens import user_token
from dinfer.serving.coordinator.worker_client import WorkerClient
from dinfer.testing import RemoteFaults
from tests.support.certificates import client_context, issue
from tests.support.command import command
from tests.support.models import floats, onnx_file
from tests.support.processes import DINFER, loopback_only, run, running
from tests.support.triton import fetch, refusal, tensors

MODEL = "(float[n] x) => (float[n] y) { a = Add(x, x) y = Abs(a) }"
TOKEN, CONTROL_TOKEN, WRONG_TOKEN = (secrets.token_hex() for _ in range(3))


def flags_of(tls):
    return ["--tls-cert", str(tls.cert), "--tls-key", str(tls.key), "--tls-ca", str(tls.ca)]


@pytest.fixture(scope="module")
def site(ray_address, tmp_path_factory):
    """A standalone worker hands on to one in Ray, by the network since it has no shared memory."""
    folder, public, private = tmp_path_factory.mktemp("site"), trustme.CA(), trustme.CA()
    own, member = issue(folder / "server", public), issue(folder / "member", public, "member")
    workers = issue(folder / "workers", private, "dinfer-worker")
    (folder / "token").write_text(f"{TOKEN}\n")
    shared = ["--worker-tls", folder / "workers"]
    with contextlib.ExitStack() as stack:
        options = {
            "env": {"DINFER_CONTROL_TOKEN": CONTROL_TOKEN, "DINFER_SHARED_MEMORY": ""},
            "stderr": stack.enter_context((folder / "log").open("w")),
        }
        board = stack.enter_context(
            running("worker", "-c", "mock", "--listen", "127.0.0.1:0", *shared, **options)
        )
        line = ["serve", onnx_file(folder, MODEL), "--ray", ray_address, "--remote", board.address]
        line += ["--grpc-port", 0, "--token-file", folder / "token", *flags_of(own), *shared]
        line += ["--log-requests", "--allow-model-control", "--allow-fault-injection"]
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        server = stack.enter_context(running(*line, "--http-port", port, **options))
        server.http_address = f"127.0.0.1:{port}"
        yield SimpleNamespace(folder=folder, member=member, workers=workers, board=board, server=server)


def test_dinfers_clients_and_commands(site, monkeypatch):
    x, address = floats(1 << 20), site.server.address
    with dinfer.Client(address, token=TOKEN, tls=site.member) as client:
        np.testing.assert_array_equal(client.infer("model", {"x": x})["y"], abs(2 * x))
    (site.folder / "x.json").write_text("[-2]")
    flags = " ".join(["-u", address, "--json", *flags_of(site.member)])
    assert "refused the token" in command(f"status {flags}").err
    assert "set DINFER_CONTROL_TOKEN" in command(f"unload model {flags}").err
    without_token = flags
    flags += f" --token-file {site.folder}/token"
    assert "needs the control token" in command(f"unload model {flags}").err
    assert len(command(f"status {flags}").json["workers"]) == 2
    assert command(f"infer model -d {site.folder}/x.json {flags}").json["outputs"][0]["data"] == [4]
    monkeypatch.setenv("DINFER_TOKEN", TOKEN)
    with pytest.raises(dinfer.Error, match="control token"), RemoteFaults(address, tls=site.member):
        pass
    monkeypatch.setenv("DINFER_CONTROL_TOKEN", CONTROL_TOKEN)
    with RemoteFaults(address, backend="onnxruntime", tls=site.member) as faults:
        assert faults.calls
    assert command(f"load model --version 1 {without_token}").json["models"][0]["version"] == "1"
    with (
        dinfer.Client(address, tls=site.member) as client,
        pytest.raises(dinfer.Error, match="no version 2; it has 1"),
    ):
        client.load("model", version=2)


def test_tritons_clients(site):
    tls, x = site.member, floats(3)
    files = {"root_certificates": tls.ca, "private_key": tls.key, "certificate_chain": tls.cert}
    context = {"ssl_context_factory": lambda **_: client_context(tls)}
    for api, address, options in [
        (tritonclient.grpc, site.server.address, files),
        (tritonclient.http, site.server.http_address, context),
    ]:
        with api.InferenceServerClient(address, ssl=True, **options) as client:
            assert client.is_model_ready("model")
            request = "model", tensors({"x": x}, api)
            usual, control = ({"authorization": f"Bearer {token}"} for token in (TOKEN, CONTROL_TOKEN))
            assert refusal(client.infer, *request)[0] in ("UNAUTHENTICATED", "401")
            np.testing.assert_array_equal(client.infer(*request, headers=usual).as_numpy("y"), abs(2 * x))
            assert refusal(client.load_model, "model", headers=usual)[0] in ("PERMISSION_DENIED", "403")
            client.load_model("model", headers=control)


def test_workers_take_only_their_own_certificates_and_not_the_clients_token(site):
    with dinfer.Client(site.server.address, token=TOKEN, tls=site.member) as client:
        addresses = [worker["address"] for worker in client.status()["workers"]]
    outsider = dinfer.Tls(cert=site.member.cert, key=site.member.key, ca=site.workers.ca)
    for address in addresses:
        WorkerClient(address, CONTROL_TOKEN, True, site.workers).close()
        for tls in (None, dinfer.Tls(ca=site.workers.ca), outsider, site.member):
            with pytest.raises(dinfer.Error, match="TLS"):
                WorkerClient(address, CONTROL_TOKEN, True, tls)
        with pytest.raises(dinfer.Error, match="refused the token"):
            WorkerClient(address, TOKEN, True, site.workers)


def test_no_secret_is_in_a_log_a_page_or_a_process_list(site, ray_address):
    import ray

    def get(path, headers):
        return fetch(site.server.http_address, "GET", path, None, headers, client_context(site.member)).body

    texts = [get("/v2", {"Authorization": f"Bearer {WRONG_TOKEN}"})]
    get("/v2", {"Authorization": f"Bearer {TOKEN}", "Content-Length": "malformed"})
    texts += [
        get(path, {"Authorization": f"Bearer {TOKEN}"}) for path in ("/", "/metrics", "/v2/models/absent")
    ]
    with dinfer.Client(site.server.address, token=TOKEN, tls=site.member) as client:
        client.infer("model", {"x": floats(1)})
        status = client.status()
    pids = {status["gateway"]["pid"], site.server.pid, *(worker["pid"] for worker in status["workers"])}
    processes = [*map(psutil.Process, pids), *psutil.Process().children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            texts.append(" ".join(process.cmdline()).encode())
    ray_logs = Path(ray._private.worker.global_worker.node.get_logs_dir_path())
    logs = [site.folder / "log", *filter(Path.is_file, ray_logs.rglob("*"))]
    assert len(logs) > 5
    everything = b"".join([*texts, json.dumps(status).encode(), *map(Path.read_bytes, logs)])
    keys = [tls.read_text().splitlines()[1] for tls in site.folder.glob("*/tls.key")]
    assert not [
        secret for secret in (TOKEN, CONTROL_TOKEN, WRONG_TOKEN, *keys) if secret.encode() in everything
    ]


@pytest.mark.parametrize(
    ("flags", "env", "allowed"),
    [
        ([], {}, False),
        ([], {"DINFER_CONTROL_TOKEN": TOKEN, "DINFER_TOKEN": " "}, False),
        ([], {"DINFER_TOKEN": TOKEN}, True),
        (["--insecure"], {}, True),
    ],
)
def test_beyond_loopback_it_needs_a_token_or_insecure(tmp_path, flags, env, allowed):
    """What is allowed gets as far as reading its model, which is absent."""
    prefix = loopback_only()
    line = [*prefix[1:], DINFER, "serve", tmp_path / "absent.onnx", "--host", "0.0.0.0", *flags]
    result = run(*line, command=prefix[0], env=env)
    assert (result.returncode, "--insecure" in result.stderr) == ((1, False) if allowed else (2, True))
    assert ("absent.onnx" in result.stderr) == allowed


@pytest.mark.parametrize(
    ("line", "control", "problem"),
    [
        ("serve m.onnx --remote 127.0.0.1:1 --host 0.0.0.0", "", "needs a control token"),
        ("serve m.onnx --remote 127.0.0.1:1 --host 0.0.0.0 --insecure", "", "needs a control token"),
        ("serve m.onnx --remote 127.0.0.1:1 --host 0.0.0.0", TOKEN, "needs a separate control token"),
        ("serve m.onnx --remote 127.0.0.1:1 --control-token-file token", "", "needs a separate control"),
        ("worker -c mock --listen 0.0.0.0:0", "", "needs a control token"),
        ("worker -c mock --listen 127.0.0.1:0", TOKEN, "needs a separate control token"),
        ("worker -c mock --listen 127.0.0.1:0 --token-file token", "", "needs a separate control token"),
    ],
    ids=lambda value: "same" if value == TOKEN else None,
)
def test_nothing_starts_that_would_give_workers_the_clients_token(tmp_path, line, control, problem):
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    unshare, *prefix = loopback_only()
    env = {"DINFER_TOKEN": TOKEN, "DINFER_CONTROL_TOKEN": control}
    result = run(*prefix, DINFER, *line.split(), command=unshare, env=env, cwd=tmp_path)
    assert (result.returncode, problem in result.stderr) == (2, True), result.stderr
    assert TOKEN not in result.stderr


def test_the_users_own_token_cannot_be_the_clients_too(monkeypatch):
    monkeypatch.setenv("DINFER_TOKEN", user_token())
    with pytest.raises(dinfer.Error, match="needs a separate control token"):
        dinfer.serve("absent.onnx", remote="127.0.0.1:1")


def test_on_loopback_with_no_control_token_the_clients_opens_no_worker(tmp_path, monkeypatch, ray_address):
    monkeypatch.setenv("DINFER_TOKEN", TOKEN)
    model, x = onnx_file(tmp_path, MODEL), floats(3)
    with (
        running("worker", "-c", "mock", "--listen", "127.0.0.1:0") as board,
        dinfer.serve(model, remote=board.address, replicas=1, keep_slivers=True) as server,
        dinfer.Client(server.address) as client,
    ):
        np.testing.assert_array_equal(client.infer("model", {"x": x})["y"], abs(2 * x))
        standalone, in_ray = (worker["address"] for worker in client.status()["workers"])
        for address in (standalone, in_ray):
            with pytest.raises(dinfer.Error, match="refused the token"):
                WorkerClient(address, TOKEN, True)
        assert command(f"plan {model} --remote {board.address}").status == 0
