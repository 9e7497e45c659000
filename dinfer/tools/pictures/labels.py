"""What both kinds of picture show in the same way."""

from dinfer.compiler.planner import Plan
from dinfer.ir.graph import TensorInfo, format_shape

# Okabe and Ito's colours, which stay apart for people who are colour-blind.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b3a800", "#888888")


def backend_colours(plan: Plan) -> dict[str, str]:
    backends = dict.fromkeys(partition.backend for partition in plan.partitions)
    return {backend: _COLOURS[index % len(_COLOURS)] for index, backend in enumerate(backends)}


def format_type(info: TensorInfo) -> str:
    dtype = "" if info.dtype is None else "string " if info.dtype.hasobject else f"{info.dtype.name} "
    return dtype + format_shape(info.shape)
