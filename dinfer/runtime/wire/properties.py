"""How a client is to prepare a model's requests. The protocol has only a map of strings for that."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from dinfer.ir.graph import Normalization, Quantization, TensorInfo

_NORMALIZATION, _QUANTIZATION = "dinfer.normalization", "dinfer.quantization"
_OPTIONAL, _DECOUPLED = "dinfer.optional", "dinfer.decoupled"


def input_properties(inputs: Sequence[TensorInfo]) -> dict[str, str]:
    """For the `properties` of the model's metadata. Each is a JSON object by input."""
    properties = {
        _NORMALIZATION: {
            info.name: {"mean": stated.mean, "std": stated.std}
            for info in inputs
            if (stated := info.normalization)
        },
        _QUANTIZATION: {info.name: asdict(info.quantization) for info in inputs if info.quantization},
        _OPTIONAL: {info.name: True for info in inputs if info.optional},
    }
    return {key: json.dumps(by_input) for key, by_input in properties.items() if by_input}


def answer_properties(decoupled: bool) -> dict[str, str]:
    return {_DECOUPLED: "true"} if decoupled else {}


def gives_many_answers(metadata: Mapping[str, Any]) -> bool:
    return _DECOUPLED in metadata.get("properties", {})


def with_properties(info: TensorInfo, properties: Mapping[str, str]) -> TensorInfo:
    if stated := json.loads(properties.get(_NORMALIZATION, "{}")).get(info.name):
        info = replace(
            info, normalization=Normalization(mean=tuple(stated["mean"]), std=tuple(stated["std"]))
        )
    if stated := json.loads(properties.get(_QUANTIZATION, "{}")).get(info.name):
        quantization = Quantization(tuple(stated["scales"]), tuple(stated["zero_points"]), stated["axis"])
        info = replace(info, quantization=quantization)
    return replace(info, optional=info.name in json.loads(properties.get(_OPTIONAL, "{}")))
