"""Tries a batch on a model, before its requests are joined."""

from collections.abc import Mapping, Sequence

import numpy as np

from dinfer.errors import ModelError, TransientError, UnavailableError
from dinfer.serving.gateway.routing import Routing
from dinfer.serving.gateway.trials.made_up import REFUSALS, Tensors, guesses


def batching_problem(routing: Routing, plan_id: str, shapes: Mapping[str, Sequence[int]]) -> str:
    """Why joining would only waste runs. Whether it changes answers is for the dialect to say."""
    routed, wiring = routing.plans[plan_id], routing.table.plans[plan_id].wiring
    signature, names = wiring.signature, wiring.signature.input_names  # a shape may also be a state's

    def run(inputs: Tensors) -> Tensors:
        outputs = [info.name for info in signature.outputs]
        try:
            return routing.executor.run(routed, dict(inputs), outputs, retry="trial")
        except TransientError:
            raise
        except UnavailableError:
            raise ModelError(f"Workers crashed each time that they ran {wiring.name!r}.") from None

    typical = {names[name]: (1, *shape[1:]) for name, shape in shapes.items() if name in names}
    for rows in guesses(signature.inputs, typical):
        try:
            run(rows)
        except REFUSALS:
            continue
        except ModelError:  # another size might cost another replica
            break
        try:
            outputs = run({name: np.concatenate([row, row]) for name, row in rows.items()})
        except (*REFUSALS, ModelError) as error:
            return f"a batch of 2 fails: {error}"
        has_rows = all(array.shape[:1] == (2,) for array in outputs.values())
        return "" if has_rows else "its outputs do not have one row for each row of the inputs"
    return ""
