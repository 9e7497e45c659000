"""A plan in brief, for the status page. Its size does not grow with the model's layers."""

from collections import Counter
from typing import Any

from dinfer.compiler.planner import Plan
from dinfer.compiler.planner.plan import WHOLE

_OPERATORS_SHOWN = 3


def outline_of(plan: Plan) -> dict[str, Any]:
    stages = []
    for stage in plan.stages:
        partitions = [plan.partitions[index] for index in stage.partitions]
        operators = Counter(layer.op_type for each in partitions for layer in each.subgraph.layers)
        copies = [copy for each in partitions for copy in each.copies]
        stages.append(
            {
                "cost_share": stage.cost_share,
                "partitions": len(partitions),
                "layers": operators.total(),
                "operators": operators.most_common(_OPERATORS_SHOWN),
                "weight_bytes": sum(w.length for each in partitions for w in each.subgraph.weights()),
                "boundary_bytes": sum(plan.typical_bytes[copy.name] for copy in copies),
            }
        )
    return {"stages": stages, "notes": [*plan.notes, *_left_out(plan)]}


def _left_out(plan: Plan) -> list[str]:
    used = {stage.backend for stage in plan.stages}
    return [
        f"auto left out {each.backends}. {each.verdict}"
        for each in (plan.findings.candidates if plan.findings else ())
        if each.layers == WHOLE and " > " not in each.backends and each.backends not in used
    ]
