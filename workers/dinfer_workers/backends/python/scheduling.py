"""What a model's configuration says about the batches that `execute` is given."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dinfer.ir.graph import STRING, Array
from dinfer.runtime.program import Schedule

_FALSE_AND_TRUE = ("int32_false_true", "fp32_false_true", "bool_false_true")


def schedule_of(config: Mapping[str, Any]) -> Schedule:
    rows, slots = int(config.get("max_batch_size", 0)), 0
    if (sequences := config.get("sequence_batching")) is not None:
        batcher = sequences.get("oldest", sequences.get("direct", {}))
        slots = int(batcher.get("max_candidate_sequences", 0)) or max(rows, 1)
    elif (batcher := config.get("dynamic_batching")) is None:
        return Schedule()
    return Schedule(
        most_rows=rows,
        delay=int(batcher.get("max_queue_delay_microseconds", 0)) / 1e6,
        preferred=tuple(map(int, batcher.get("preferred_batch_size", ()))),
        ragged=tuple(each["name"] for each in config.get("input", ()) if each.get("allow_ragged_batch")),
        slots=slots,
    )


def places_by_slot(config: Mapping[str, Any]) -> bool:
    """With the direct strategy, a sequence's requests always have the same index in their batches."""
    return "sequence_batching" in config and "oldest" not in config["sequence_batching"]


def idle_inputs(config: Mapping[str, Any], like: Mapping[str, Array]) -> dict[str, Array]:
    """For a slot that has no request in a batch: zeros, and every control false."""
    inputs = {name: np.full_like(array, b"" if array.dtype == STRING else 0) for name, array in like.items()}
    for entry in config["sequence_batching"].get("control_input", ()):
        for control in entry["control"]:
            for values in filter(None, map(control.get, _FALSE_AND_TRUE)):
                inputs[entry["name"]].fill(values[0])
    return inputs
