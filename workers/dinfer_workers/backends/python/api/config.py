"""A model's configuration, in Triton's JSON form."""

import json
from collections.abc import Mapping
from typing import Any

from dinfer.errors import listing

_REQUIRED = ("name", "data_type", "dims")
_UNSAID: dict[str, dict[str, Any]] = {
    "input": {"format": "FORMAT_NONE", "allow_ragged_batch": False, "optional": False},
    "output": {"label_filename": ""},
}


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return _find(model_config, "input", name)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return _find(model_config, "output", name)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def _find(config: Mapping[str, Any], side: str, name: str) -> Any:
    return next((each for each in config.get(side, ()) if each["name"] == name), None)


class ModelConfig:
    """For `auto_complete_config`, which may add to what config.pbtxt says, but not contradict it."""

    def __init__(self, model_config: str) -> None:
        self._model_config: dict[str, Any] = {"max_batch_size": 0, "input": [], "output": []}
        self._model_config |= json.loads(model_config)

    def as_dict(self) -> dict[str, Any]:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (stated := self._model_config["max_batch_size"]) > max_batch_size:
            raise _conflict("max_batch_size", stated, max_batch_size)
        self._model_config["max_batch_size"] = int(max_batch_size)

    def set_dynamic_batching(self) -> None:
        for scheduler in self._model_config.keys() & {"sequence_batching", "ensemble_scheduling"}:
            raise _conflict("the scheduler", scheduler, "dynamic_batching")
        self._model_config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, bool]) -> None:
        if unknown := transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError(f"A transaction policy has only 'decoupled', not {listing(sorted(unknown))}.")
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, value in transaction_policy_dict.items():
            if policy.setdefault(key, value) != value:
                raise _conflict(key, policy[key], value)

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, (*_REQUIRED, "optional"))

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, _REQUIRED)

    def _add(self, side: str, given: Mapping[str, Any], allowed: tuple[str, ...]) -> None:
        if not set(_REQUIRED) <= given.keys() <= set(allowed):
            raise ValueError(f"An {side} is given by {listing(allowed)}, not by {listing(given)}.")
        tensor = {**given, "dims": [int(size) for size in given["dims"]]}
        if (stated := _find(self._model_config, side, tensor["name"])) is None:
            self._model_config[side].append({"is_shape_tensor": False, **_UNSAID[side], **tensor})
            return
        for key, value in tensor.items():
            if stated.get(key, value) not in (value, "TYPE_INVALID", []):
                raise _conflict(f"{key} of the {side} {tensor['name']!r}", stated[key], value)
        stated.update(tensor)


def _conflict(what: str, stated: object, given: object) -> ValueError:
    return ValueError(f"The configuration has {stated} for {what}, and auto_complete_config gives {given}.")
