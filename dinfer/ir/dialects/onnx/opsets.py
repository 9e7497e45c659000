"""The versions of ONNX's own operator set at which operators changed their form, and defaults."""

from onnx import defs

from dinfer.ir.graph import Graph

SHAPE_AS_OPERAND = 5
NUMPY_BROADCASTING = 7
POOL_COUNTS_PADDING = 7
VARIADIC_BROADCASTING = 8
LIMITS_AS_OPERANDS = 11
PADS_AS_OPERAND = 11


def version(graph: Graph) -> int:
    return int(graph.details["opsets"].get("", 0))


def newest(domain: str) -> int:
    """The version of a domain that a model uses without naming one."""
    return int(defs.C.schema_version_map().get(domain, (1, 1))[1])
