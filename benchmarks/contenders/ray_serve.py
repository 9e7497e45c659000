"""Ray Serve behind its gRPC proxy. The deployment is in ray_serve_app.py."""

import contextlib
import json
from collections.abc import Iterator, Sequence

from contenders.engine import Tensors
from contenders.environments import environment
from contenders.local_ray import local_ray_variables
from contenders.models import Model
from contenders.processes import LOOPBACK, free_port, running
from contenders.server import Server
from dinfer.machine import available_cores
from dinfer.runtime.wire.datatypes import DATATYPES

SETTINGS = {
    # Its makers' switch: no thread for the model or the router, gRPC to the replicas, a frozen heap.
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    # That also gives each replica a port for HAProxy, which is off because it listens on every interface.
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(1 << 30),  # the default refuses an answer of 4 MiB
    # Less housekeeping on the cores that serve. By default each of these runs ten times a second.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_worker_niceness": "0",  # as dinfer has it. At Ray's 15, the load generator would go first.
}


@contextlib.contextmanager
def start(models: Sequence[Model]) -> Iterator[Server]:
    described = {
        model.name: {
            "path": str(model.path),
            "inputs": _described(model.samples[0]),
            "outputs": _described(model.answers[0]),
        }
        for model in models
    }
    python, port = environment("ray-serve") / "bin" / "python", free_port()
    command = [python, "-m", "contenders.ray_serve_app", port, free_port(), available_cores()]
    with (
        local_ray_variables() as variables,
        running(command, variables | SETTINGS, in_order=False) as program,
    ):
        program.write_line(json.dumps(described))
        program.read_line()
        yield Server(program, f"{LOOPBACK}:{port}")


def _described(tensors: Tensors) -> list[dict[str, object]]:
    return [{"name": name, "datatype": DATATYPES[x.dtype], "shape": x.shape} for name, x in tensors.items()]
