"""The values of constants that a rewrite can compute with."""

from dinfer.ir.dialects import constant_value
from dinfer.ir.graph import Array, Graph


def is_plain_constant(graph: Graph, name: str) -> bool:
    """Whether it is a constant of numbers that is stored as NumPy would: not sparse, packed or blockwise."""
    if name not in graph.constants:
        return False
    info = graph.tensors[name]
    return info.dtype is not None and info.can_cross and info.dtype.kind in "biuf" and not info.details


def plain_value(graph: Graph, name: str) -> Array | None:
    return constant_value(graph, name) if is_plain_constant(graph, name) else None


def plain_integers(graph: Graph, name: str) -> tuple[int, ...] | None:
    """A constant of integers, such as a shape or a list of axes, flattened."""
    value = plain_value(graph, name)
    return None if value is None or value.dtype.kind not in "iu" else tuple(value.reshape(-1).tolist())


def plain_number(graph: Graph, name: str) -> float | None:
    """The value of a constant that has one element."""
    value = plain_value(graph, name)
    return None if value is None or value.size != 1 else float(value.item())
