"""The loop with its threads, on workers in this process."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dinfer.backend.registry import BackendChoice
from dinfer.errors import Error, UnavailableError
from dinfer.ir.dialects.files import read_model
from dinfer.runtime.load_settings import LoadSettings
from dinfer.serving.coordinator.deployment import Deployment
from dinfer.serving.coordinator.launchers import ThreadLauncher
from dinfer.serving.coordinator.models.install import Planning
from dinfer.serving.coordinator.placement.resources import CPU, Cluster, Node
from dinfer.serving.coordinator.processes import Processes
from dinfer.serving.coordinator.remote_driver import RemoteDriver
from dinfer.serving.coordinator.standalone import Remotes
from dinfer.serving.gateway.catalogue import Catalogue
from dinfer.serving.generation.reading import read_decoder
from dinfer.serving.remote_hosts import OwnGateway
from tests.support.decoders import export

MOCK = BackendChoice("mock", "mock")

pytestmark = pytest.mark.timeout(30)


@pytest.fixture
def deployment():
    with contextlib.closing(RemoteDriver("token")) as driver:
        processes = Processes(Remotes({}, "token", None), ThreadLauncher(None), OwnGateway(driver))
        with contextlib.closing(Deployment(processes)) as made:
            yield made


def test_ctrl_c_while_a_worker_starts_does_not_keep_it_from_closing(deployment, monkeypatch, caplog):
    def interrupt(_launcher, _handle, cancelled):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        cancelled.wait(20)
        raise UnavailableError("It was cancelled.")

    monkeypatch.setattr(ThreadLauncher, "wait_for", interrupt)
    with pytest.raises(KeyboardInterrupt), deployment.planning({}, ()):
        deployment.any_worker(MOCK)
    deployment.close()
    assert "a fault of its own" not in caplog.text


def test_an_offer_while_the_gateways_drain_starts_no_new_one(deployment, monkeypatch):
    draining, offered = threading.Event(), threading.Event()

    def drain(_):
        draining.set()
        offered.wait(20)

    monkeypatch.setattr(OwnGateway, "drain", drain)
    deployment.offer(Catalogue())
    with ThreadPoolExecutor(1) as pool:
        closed = pool.submit(deployment.close)
        assert draining.wait(10)
        deployment.offer(Catalogue())
        offered.set()
        closed.result(10)


def test_a_worker_that_could_not_start_for_one_model_is_tried_for_the_next(deployment, monkeypatch):
    def refuse(*_):
        raise UnavailableError("There is no device.")

    with monkeypatch.context() as patch, deployment.planning({}, ()):
        patch.setattr(ThreadLauncher, "launch", refuse)
        with pytest.raises(UnavailableError, match="no device"):
            deployment.any_worker(MOCK)
    with deployment.planning({}, ()):
        assert deployment.any_worker(MOCK).info.backend == "mock"


def test_a_gateway_that_cannot_take_its_routes_fails_the_start(deployment, monkeypatch):
    def update(*_):
        raise ImportError("It lacks a library.")

    monkeypatch.setattr(OwnGateway, "update", update)
    with pytest.raises(Error, match="lacks a library"):
        deployment.offer(Catalogue())


@pytest.mark.parametrize(
    ("options", "threads"),
    [({}, 6), ({"replicas": 2}, 3), ({"resources": {"onnxruntime.CPU": 2}}, 2), ({"threads": 4}, 4)],
)
def test_a_decoder_takes_the_cores_of_a_clusters_smallest_node(
    deployment, tmp_path, monkeypatch, options, threads
):
    nodes = {name: Node({CPU: cores}, {CPU: cores}) for name, cores in (("", 6), ("head", 0), ("large", 32))}
    monkeypatch.setattr(ThreadLauncher, "cluster", lambda *_, **__: Cluster(nodes))
    file, settings = (
        export(tmp_path, blocks=2) / "model.onnx",
        LoadSettings().overridden({"stages": 2, **options}),
    )
    graph, _ = read_decoder(file, read_model(file), settings)
    with contextlib.closing(Planning(deployment, graph, settings, cores=None, served=True)) as planning:
        assert [stage.threads for stage in planning.plan().stages] == [threads] * 2
