"""Layer times from onnxruntime's own profiler, under the names that the model gave its layers."""

import contextlib
import json
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dinfer.backend import Array, Graph, Layer, LayerTime, Workload

_KERNEL = "_kernel_time"
# What onnxruntime's rewrites add to the name of a node, or of the tensor that a new node writes.
_DECORATION = re.compile(r"^fused |(?:_token_\d+|_nchwc|_nhwc|/duplicated|/\w*(?:Fusion|Transformer)\w*/?)$")
_LONGEST_FUSION = 4  # Conv, BatchNormalization, Add and an activation


@contextlib.contextmanager
def profiled(
    subgraph: Graph,
    open_twin: Callable[[str], tuple[Workload, Any]],
    inputs: Mapping[str, Array],
    record: Callable[[LayerTime], None],
    by_origins: bool,
) -> Iterator[Workload]:
    """A session's profiler reports once and cannot be started again, so each timed run has a new session.

    `open_twin` takes the prefix of the report's path, and gives a workload with its session. A subgraph
    that was lowered names its layers `by_origins`.
    """
    with tempfile.TemporaryDirectory(prefix="dinfer-") as folder:
        twin, session = open_twin(f"{folder}/profile")
        try:
            with contextlib.suppress(Exception):  # the real run will meet it too
                twin.run(inputs)  # a first run also plans memory, which no layer should be blamed for
            start_ns = time.monotonic_ns()
            yield twin
        finally:
            report = Path(session.end_profiling())
        events = json.loads(report.read_text(errors="replace"))
    for layer_time in _last_run(subgraph, events, start_ns, by_origins):
        record(layer_time)


def _last_run(
    subgraph: Graph, events: Sequence[Mapping[str, Any]], start_ns: int, by_origins: bool
) -> Iterator[LayerTime]:
    runs = [event["ts"] for event in events if event["cat"] == "Session" and event["name"] == "model_run"]
    if len(runs) < 2:  # a subgraph with no outputs is never run
        return
    layers = {layer.name: layer for layer in subgraph.layers}
    kernels = [event for event in events if event["cat"] == "Node" and event["name"].endswith(_KERNEL)]
    origin = free_at = runs[-1]
    for event in sorted(kernels, key=lambda event: (event["ts"], -event["dur"])):
        if event["ts"] < free_at:  # in the first run, or inside an If or a Loop, whose time includes it
            continue
        op, free_at = event["args"]["op_name"], event["ts"] + event["dur"]
        node = event["name"].removesuffix(_KERNEL)
        found = _layers_of(node, op, subgraph, layers)
        names = (name for layer in found for name in (layer.origins if by_origins else (layer.name,)))
        name = " + ".join(dict.fromkeys(names)) or node
        yield LayerTime(
            name, op, start_ns + (event["ts"] - origin) * 1000, start_ns + (free_at - origin) * 1000
        )


def _layers_of(node: str, op: str, subgraph: Graph, layers: Mapping[str, Layer]) -> list[Layer]:
    """A node that onnxruntime added, such as a change of layout, stands for none."""
    name = node
    while name not in layers:
        if name != node and name in subgraph.producers:
            last = subgraph.producers[name]
            return _fused(last, op, subgraph, _LONGEST_FUSION) or [last]
        name, changed = _DECORATION.subn("", name, count=1)
        if not changed:
            return []
    return [layers[name]]


def _fused(last: Layer, op: str, subgraph: Graph, most: int) -> list[Layer]:
    """The shortest chain from a layer of the kernel's operator to `last`, with nothing else reading it."""
    if last.op_type == op:
        return [last]
    private = (n for n in last.reads if n in subgraph.producers and len(subgraph.consumers[n]) == 1)
    chains = [_fused(subgraph.producers[n], op, subgraph, most - 1) for n in private] if most > 1 else []
    chain = min(filter(None, chains), key=len, default=None)
    return [*chain, last] if chain else []
