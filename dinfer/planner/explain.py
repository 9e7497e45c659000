"""A plan as plain data, for `--json` and for display."""

from typing import Any

from dinfer.graph import Graph, Layer, TensorInfo
from dinfer.planner.plan import MEM_COPY, Plan


def explain(plan: Plan) -> dict[str, Any]:
    return {
        "format": plan.graph.dialect,
        "inputs": [_tensor(plan.graph.tensors[name]) for name in plan.graph.inputs],
        "outputs": [_tensor(plan.graph.tensors[name]) for name in plan.graph.outputs],
        "stages": [
            {"backend": stage.backend, "partitions": list(stage.partitions), "cost_share": stage.cost_share}
            for stage in plan.stages
        ],
        "partitions": [
            {
                "backend": partition.backend,
                "stage": partition.stage,
                "weight_bytes": _weight_bytes(partition.subgraph),
                "layers": [_layer(plan, layer) for layer in partition.layers],
            }
            for partition in plan.partitions
        ],
        "rewrites": [{"rewrite": name, "layers": list(layers)} for name, layers in plan.rewrites.items()],
        "notes": list(plan.notes),
    }


def _tensor(info: TensorInfo) -> dict[str, Any]:
    dtype = None if info.dtype is None else "string" if info.dtype.hasobject else info.dtype.name
    return {"name": info.name, "dtype": dtype, "shape": None if info.shape is None else list(info.shape)}


def _layer(plan: Plan, layer: Layer) -> dict[str, Any]:
    entry = {"name": layer.name, "op": layer.op}
    if layer.op == MEM_COPY:
        return {**entry, "source": layer.attributes["source"], "bytes": plan.typical_bytes[layer.name]}
    return {**entry, "origins": list(layer.origins), "refusals": dict(plan.refusals.get(layer.name, {}))}


def _weight_bytes(graph: Graph) -> int:
    return sum(weight.length for weight in graph.weights())
