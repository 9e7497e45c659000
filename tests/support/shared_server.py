"""One server for the tests of many files, since its gateway and each worker take seconds to start."""

import shutil

import tritonclient.grpc
from tritonclient.utils import InferenceServerException

import dinfer
from tests.support.processes import wait_until


class SharedServer:
    """A file of tests puts its models in `folder` and calls `load`. Workers outlive the models."""

    def __init__(self, server, folder):
        self._server, self.folder = server, folder

    def load(self, failing=()):
        """Gives the server. Exactly the models in `failing` must fail to load."""
        problems = {}
        with tritonclient.grpc.InferenceServerClient(self._server.address) as client:
            for name in self._names():
                try:
                    client.load_model(name)
                except InferenceServerException as error:
                    problems[name] = error.message()
        assert problems.keys() == set(failing), problems
        return self._server

    def clear(self):
        with tritonclient.grpc.InferenceServerClient(self._server.address) as client:
            for name in self._names():
                client.unload_model(name)
        for path in self.folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        with dinfer.Client(self._server.address) as client:
            wait_until(
                lambda: all(w["reachable"] and not w["partitions"] for w in client.status()["workers"])
            )

    def _names(self):
        return sorted(path.name if path.is_dir() else path.stem for path in self.folder.iterdir())


def workers_of(client, model):
    """Those that run any of its stages."""
    status = client.status()
    stages = next(each["stages"] for each in status["models"] if each["name"] == model)
    return [worker for worker in status["workers"] if any(worker["id"] in s["workers"] for s in stages)]
