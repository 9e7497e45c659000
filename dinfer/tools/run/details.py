"""The layers that run, with their tensors and options, for a profile to carry."""

import math
from dataclasses import asdict
from typing import Any

from dinfer.compiler.planner import Plan
from dinfer.ir.graph import TensorInfo
from dinfer.ir.tensorfiles.values import type_name


def network_details(plan: Plan) -> list[dict[str, Any]]:
    return [
        {
            "name": layer.name,
            "op": layer.op,
            "partition": partition.index,
            "backend": partition.backend,
            "inputs": [_tensor(partition.subgraph.tensors[name]) for name in layer.reads],
            "outputs": [_tensor(partition.subgraph.tensors[name]) for name in layer.writes],
            "attributes": {key: value for key, value in layer.attributes.items() if _is_plain(value)},
        }
        for partition in plan.partitions
        for layer in partition.subgraph.layers
    ]


def _tensor(info: TensorInfo) -> dict[str, Any]:
    return {
        "name": info.name,
        "dtype": None if info.dtype is None else type_name(info.dtype),
        "shape": info.shape,
        "quantization": info.quantization and asdict(info.quantization),
    }


def _is_plain(value: Any) -> bool:
    """Not a body, a tensor or bytes, and nothing else that JSON lacks."""
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
