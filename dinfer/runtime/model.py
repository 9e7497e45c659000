"""A model that runs in this process: hosts and a driver over local links."""

import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from numbers import Integral
from typing import Any, Self

from dinfer.backend import Backend
from dinfer.backend.registry import BackendChoice, check_installed, parse_choices
from dinfer.dialects.files import pick_signature
from dinfer.errors import Error, LayersFailed, ModelError, UsageError
from dinfer.graph import Array, TensorInfo
from dinfer.network import ModelSource, default_name, label_of, read_graphs
from dinfer.passes import Optimization
from dinfer.planner import Plan, make_plan
from dinfer.planner.place import available_cores, check_counts, default_backends
from dinfer.runtime.advisors import Advisors
from dinfer.runtime.caller import Caller
from dinfer.runtime.driver import Driver, Job
from dinfer.runtime.fallback import Degradation
from dinfer.runtime.host import PartitionHost
from dinfer.runtime.messages import Link
from dinfer.runtime.retry import with_retries
from dinfer.runtime.wiring import wire

_DRIVER = "driver"


class Model:
    """What `dinfer.load` returns. It is safe to use from many threads."""

    def __init__(
        self,
        name: str,
        plan: Plan,
        backends: Sequence[Backend],
        threads: int,
        fallbacks: Sequence[BackendChoice] = (),
    ) -> None:
        self._plan = plan
        self._wiring, specs = wire(plan, name, fallbacks)
        self._links: dict[str, Link] = {}
        self._driver = Driver(_DRIVER, self._links)
        self._links[_DRIVER] = self._driver
        self._replicas = [(f"stage {index}",) for index in range(len(plan.stages))]
        self._hosts = []
        for (peer,), stage, backend in zip(self._replicas, plan.stages, backends, strict=True):
            self._hosts.append(PartitionHost(peer, stage.backend, backend, self._links))
            self._links[peer] = self._hosts[-1]
        for partition, spec in zip(plan.partitions, specs, strict=True):
            self._hosts[partition.stage].load(spec, threads, hand_back=bool(fallbacks))
        self._broken_sequences: set[str] = set()
        ends = [(len(spec.subgraph.inputs), len(spec.results)) for spec in specs]
        self._whole = specs[0].key if ends == [(len(self.inputs), len(self.outputs))] else None
        self._finalizer = weakref.finalize(self, _shut_down, self._hosts, self._driver, self._links)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._wiring.signature.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._wiring.signature.outputs

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def degraded(self) -> Mapping[int, Degradation]:
        """By index, the partitions that run on a fallback for now. Each has a `backend` and a `reason`."""
        loaded = (partition for host in self._hosts for partition in host.partitions)
        return {each.spec.key.position: each.degradation for each in loaded if each.degradation}

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        sequence: int | str | None = None,
    ) -> dict[str, Array]:
        """Gives the outputs named, or all of them.

        A model with internal state starts fresh, unless the run continues a `sequence`.
        """
        if not self._links:
            raise UsageError("The model is closed.")
        signature = self._wiring.signature
        arrays, wanted = signature.check_inputs(inputs), signature.check_outputs(outputs)
        if sequence is not None and self._wiring.stateful:
            results = self._step(arrays, wanted, _sequence_key(sequence))
        else:
            results = with_retries(lambda: self._attempt(arrays, wanted, ""))
        return {name: results[tensor] for name, tensor in wanted.items()}

    def _step(
        self, inputs: Mapping[str, Array], wanted: Mapping[str, str], sequence: str
    ) -> Mapping[str, Array]:
        """A step is never run again, and one that fails may have moved part of the state on."""
        if sequence in self._broken_sequences:
            raise ModelError("A step of this sequence failed, so its state is lost; end it and start again.")
        try:
            return self._attempt(inputs, wanted, sequence)
        except BaseException:
            self._broken_sequences.add(sequence)
            raise

    def _attempt(
        self, inputs: Mapping[str, Array], wanted: Mapping[str, str], sequence: str
    ) -> Mapping[str, Array]:
        if self._whole is not None:
            return self._hosts[0].run_alone(self._whole, inputs, sequence)
        caller, job = Caller(), Job(self._wiring, inputs, tuple(wanted.values()), sequence=sequence)
        self._driver.submit(job, self._replicas, caller.finish, caller)
        try:
            outcome = caller.wait()
        except BaseException:
            self._driver.cancel(job)
            raise
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def end_sequence(self, sequence: int | str) -> None:
        """Frees a sequence's state. Its id then starts fresh."""
        self._broken_sequences.discard(key := _sequence_key(sequence))
        for host in self._hosts:
            host.end_sequence(key)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _sequence_key(sequence: int | str) -> str:
    if not isinstance(sequence, Integral | str):
        raise UsageError(f"A sequence's id is an integer or a string, not {type(sequence).__name__}.")
    return f"text {sequence}" if isinstance(sequence, str) else f"number {sequence}"


def _shut_down(hosts: Sequence[PartitionHost], driver: Driver, links: dict[str, Link]) -> None:
    peers = list(links)
    links.clear()
    for peer in peers:
        driver.peer_lost(peer)
    for host in hosts:
        host.close()


def load(
    model: ModelSource,
    *,
    backends: str | Sequence[str] | None = None,
    stages: int | None = None,
    threads: int | None = None,
    signature: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    options: Mapping[str, Any] | None = None,
    optimize: bool = True,
    fp16: bool = False,
    fallback: bool = True,
) -> Model:
    """Loads an .onnx or .tflite file, `hf://owner/repo/file` or a Network, to run in this process.

    Args:
        backends: By preference. The default is the format's own engine, then `reference`.
        stages: Cut the model into this many stages of similar cost.
        threads: For each engine. The default is all cores.
        signature: One of a TFLite file's signatures. The default is its first.
        shapes: Typical shapes of inputs that have free dimensions, to estimate costs by.
        options: For backends, as in `{"mock.layer_ms": 5}`.
        optimize: False turns every rewrite off, so the layers run as the model has them.
        fp16: Reduce float32 to float16, which changes answers. Inputs and outputs keep their types.
        fallback: False makes a backend's failure an error, where its layers would move to the next backend.
    """
    check_counts(stages=stages, threads=threads)
    optimization = Optimization(optimize, fp16)
    graph = pick_signature(read_graphs(model), signature, label_of(model))
    listed = parse_choices(default_backends(graph) if backends is None else backends, options)
    check_installed(choice.kind for choice in listed)
    choices = {choice.name: choice for choice in listed}
    advisors = Advisors(cache(lambda name: choices[name].create()), fallback)
    while True:  # each round rules some layers out for a backend
        plan = make_plan(graph, listed, advisors, stages, shapes, optimization)
        instances = [choices[stage.backend].create() for stage in plan.stages]
        try:
            return Model(
                default_name(model), plan, instances, threads or available_cores(), listed if fallback else ()
            )
        except LayersFailed as failure:
            advisors.hand_back(failure)
