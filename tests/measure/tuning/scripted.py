"""A bench whose times, errors and failures are made up, and whose clock moves only as it runs."""

import contextlib
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import numpy as np

from dinfer.backend import Device
from dinfer.compiler.planner.estimates.predict import LinkCost, Timed
from dinfer.compiler.planner.settings import Constraints, Tuning
from dinfer.errors import BackendError
from dinfer.ir.dialects.files import read_model
from dinfer.measure.tuning import choose_plan
from dinfer.measure.tuning.bench import LoadedPart, Ran
from dinfer.runtime.advisors import Advisors
from dinfer.runtime.load_settings import LoadSettings
from tests.support.models import onnx_file

KERNELS = {"Sin": np.sin, "Exp": np.exp, "Sign": np.sign}


def chain_file(folder, ops=("Sin",) * 8, size=4, name="model"):
    """Its layers are t0, t1 and so on."""
    body = " ".join(f"t{n} = {op}({f't{n - 1}' if n else 'x'})" for n, op in enumerate(ops))
    return onnx_file(folder, f"(float[{size}] x) => (float[{size}] t{len(ops) - 1}) {{ {body} }}", name=name)


@dataclass
class Script:
    """What a backend does. Layers go by their numbers."""

    ms: float = 1.0
    ms_of: dict = field(default_factory=dict)
    errors: dict = field(default_factory=dict)
    failures: dict = field(default_factory=dict)
    refuses: tuple = ()
    row_ms: float = 0.0
    """What each row of a matrix adds to a layer's time."""
    batch_error: float = 0.0
    most_rows: int = 1000
    addresses: dict = field(default_factory=dict)
    """How many times slower each standalone worker is."""
    parallel: bool = False
    busy: float = 1.0
    memory: int | None = None
    version: str = "1"


class ScriptedBench:
    def __init__(self, cores=4, served=True, link_ms=0.01, **scripts):
        self.cores, self.served, self._link = cores, served, LinkCost(link_ms / 1000, 0.0)
        self.scripts = {"onnxruntime": Script(), "reference": Script(10), **scripts}
        self.now = self._cpu = 0.0
        self.opened, self.inputs = [], []

    def plan(self, path, backends="auto", predict=False, constraints=None, tuning=None, **settings):
        graph = read_model(path)
        if backends == "auto":
            backends = ["auto", *(name for name in self.scripts if name != "reference")]
        settings = LoadSettings(
            backends=backends,
            constraints=Constraints(**constraints or {}),
            tuning=Tuning(**tuning or {}),
            **settings,
        )
        lineup, advisors = settings.line_up(graph, self.scripts), Advisors(self._advisor, fallback=True)
        clock = SimpleNamespace(monotonic=lambda: self.now)
        with (
            mock.patch("dinfer.measure.tuning.budget.time", clock),
            mock.patch("dinfer.measure.tuning.timing.time", clock),
        ):
            return choose_plan(graph, lineup, advisors, settings, self, predict)

    def addresses(self, backend):
        return list(self.scripts[backend].addresses)

    def memory(self, backend):
        return self.scripts[backend].memory

    def get_ready(self, backends):
        pass

    def link(self):
        return self._link

    def client_call(self, request_bytes, answer_bytes):
        return Timed(2 * self._link.seconds, 1.0)

    def fingerprint(self, backend):
        return self.scripts[backend].version

    @contextlib.contextmanager
    def open(self, backend, address, subgraph, threads):
        script = self.scripts[backend]
        self.opened.append(backend)

        def run(inputs):
            values, seconds = dict(inputs), 0.0
            self.inputs += [inputs["x"]] if "x" in inputs else []
            for layer in subgraph.layers:
                if failure := script.failures.get(number := int(layer.name[1:])):
                    raise failure
                exact = KERNELS[layer.op_type](values[layer.inputs[0]])
                rows = len(exact) if exact.ndim == 2 else 0
                if rows > script.most_rows:
                    raise BackendError("too many rows")
                error = script.errors.get(number, 0) + script.batch_error * (rows > 1)
                values[layer.name] = exact + np.float32(error)
                seconds += rows * script.row_ms / 1000
                seconds += script.ms_of.get(number, script.ms) * script.addresses.get(address, 1) / 1000
            self._cpu += seconds * script.busy
            seconds /= threads if script.parallel else 1
            self.now += seconds
            return Ran({name: values[name] for name in subgraph.outputs}, seconds)

        yield LoadedPart(run, lambda: self._cpu)

    def _advisor(self, backend):
        refused = {f"t{number}": "it is scripted to refuse" for number in self.scripts[backend].refuses}
        return SimpleNamespace(device=lambda: Device(backend), support=lambda _graph: refused)


def layout(plan):
    """Such as "npu:012 onnxruntime:3"."""
    return " ".join(
        f"{each.backend}:{''.join(layer.name[1:] for layer in each.subgraph.layers)}"
        for each in plan.partitions
    )


def verdicts(plan, backends):
    return {each.layers: each.verdict for each in plan.findings.candidates if each.backends == backends}
