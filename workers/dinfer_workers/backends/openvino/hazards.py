"""Layers that OpenVINO crashes on or gets wrong. They are refused without asking it, and so can fall back."""

from collections.abc import Callable

from dinfer.backend import Graph, Layer
from dinfer.dialects import Trait, get_dialect

_Check = Callable[[Graph, Layer], str | None]
_DTYPES = set("bool float16 float32 int8 int16 int32 int64 uint8 uint16".split())


def find_hazard(graph: Graph, layer: Layer) -> str | None:
    if Trait.HIDDEN_STATE in get_dialect(graph.dialect).traits(graph, layer):
        return "it keeps no resource variables or tables"
    if any(item.before == item.after and item.before in layer.reads for item in graph.state):
        return "it does not update state in place"
    for name in (*layer.reads, *layer.writes):
        if reason := _odd_tensor(graph, name):
            return reason
    for body in layer.bodies:
        for inner in body.layers:
            if reason := find_hazard(body, inner):
                return reason
    check = _CHECKS.get(layer.op)
    return check(graph, layer) if check else None


def _odd_tensor(graph: Graph, name: str) -> str | None:
    info = graph.tensors[name]
    if info.dtype is None:
        return f"{name!r} is not a tensor of a known type"
    if info.dtype.name not in _DTYPES:
        return f"it does not compute in {'strings' if info.dtype.hasobject else info.dtype}"
    if info.shape is None:
        return f"the rank of {name!r} is unknown"
    return None


_CHECKS: dict[str, _Check] = {}
