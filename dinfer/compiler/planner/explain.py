"""A plan as plain data, for `--json` and for display."""

from typing import Any

from dinfer.backend.evaluator import Evaluator
from dinfer.compiler.planner.carried import CarriedLayers
from dinfer.compiler.planner.plan import MEM_COPY, Findings, Plan, Prediction, Stage
from dinfer.compiler.planner.units import find_bonds
from dinfer.ir.graph import Graph, Layer, TensorInfo
from dinfer.ir.graph.decoder import decoder_of


def explain(plan: Plan) -> dict[str, Any]:
    carried = _carried(plan)
    bonds = _bonds(plan, carried)

    def describe(layer: Layer) -> dict[str, Any]:
        entry = {"name": layer.name, "op": layer.op}
        if layer.op == MEM_COPY:
            return {**entry, "source": layer.attributes["source"], "bytes": plan.typical_bytes[layer.name]}
        rare = {"hint": layer.hint, "bond": bonds.get(layer.name), "carried": layer.name in carried}
        return {
            **entry,
            "origins": list(layer.origins),
            "refusals": dict(plan.refusals.get(layer.name, {})),
            **{key: value for key, value in rare.items() if value},
        }

    return {
        "format": plan.graph.dialect,
        "inputs": [_tensor(plan.graph.tensors[name]) for name in plan.graph.inputs],
        "outputs": [_tensor(plan.graph.tensors[name]) for name in plan.graph.outputs],
        "stages": list(map(_stage, plan.stages)),
        "partitions": [
            {
                "backend": partition.backend,
                "stage": partition.stage,
                "weight_bytes": _weight_bytes(partition.subgraph),
                "layers": [describe(layer) for layer in partition.layers],
            }
            for partition in plan.partitions
        ],
        "rewrites": [{"rewrite": name, "layers": list(layers)} for name, layers in plan.rewrites.items()],
        "notes": list(plan.notes),
        "generation": _generation(plan),
        **_findings(plan.findings or Findings(None, 0)),
    }


def _generation(plan: Plan) -> dict[str, Any] | None:
    if (decoder := decoder_of(plan.graph)) is None:
        return None
    return {
        "max_context": decoder.max_context,
        "max_streams": decoder.max_streams,
        "in_place": not any(stage.copies_cache for stage in plan.stages if stage.cache_bytes),
    }


def _stage(stage: Stage) -> dict[str, Any]:
    return {
        "backend": stage.backend,
        "partitions": list(stage.partitions),
        "cost_share": stage.cost_share,
        "replicas": stage.replicas,
        "threads": stage.threads,
        "workers": list(stage.workers),
        "memory_bytes": stage.memory_bytes,
        "cache_bytes": stage.cache_bytes,
        "measured_ms": _milliseconds(stage.seconds),
    }


def _findings(findings: Findings) -> dict[str, Any]:
    def prediction(found: Prediction | None) -> dict[str, Any] | None:
        return (
            None
            if found is None
            else {"latency_ms": 1000 * found.latency_seconds, "throughput": found.requests_per_second}
        )

    candidates = [
        {
            "backends": each.backends,
            "layers": each.layers,
            "measured_ms": _milliseconds(each.seconds),
            "chosen": each.chosen,
            "verdict": each.verdict,
        }
        for each in findings.candidates
    ]
    tuning = {"goal": findings.goal, "seconds": findings.tuning_seconds, "cached": findings.cached}
    return {
        "tuning": {**tuning, "max_batch": findings.batch_rows, "candidates": candidates}
        if findings.goal
        else None,
        "predicted": prediction(findings.predicted),
        "plain_replication": prediction(findings.replicated),
    }


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else 1000 * seconds


def _tensor(info: TensorInfo) -> dict[str, Any]:
    dtype = None if info.dtype is None else "string" if info.dtype.hasobject else info.dtype.name
    return {"name": info.name, "dtype": dtype, "shape": None if info.shape is None else list(info.shape)}


def _carried(plan: Plan) -> set[str]:
    """The layers that only prepare a constant or a decoder's mask, and so go wherever that is needed."""
    carried = CarriedLayers(plan.graph, {}, Evaluator())
    return {layer.name for layer in plan.graph.layers if layer in carried} - plan.refusals.keys()


def _bonds(plan: Plan, carried: set[str]) -> dict[str, str]:
    """What holds each bonded layer to others. A bond that the planner had to break is left out."""
    home = {layer.name: each.index for each in plan.partitions for layer in each.subgraph.layers}
    assigned = [layer for layer in plan.graph.layers if layer.name not in carried]
    return {
        layer.name: bond.what
        for bond in reversed(find_bonds(plan.graph, assigned))
        if len({home.get(layer.name) for layer in bond.layers}) == 1
        for layer in bond.layers
    }


def _weight_bytes(graph: Graph) -> int:
    return sum(weight.length for weight in graph.weights())
