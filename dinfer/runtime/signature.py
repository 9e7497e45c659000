"""A model's inputs and outputs, and the checks on what a caller gives and asks for."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from dinfer.errors import InputError, listing
from dinfer.ir.graph import STRING, Array, Graph, TensorInfo, format_shape
from dinfer.ir.graph.strings import map_to_bytes
from dinfer.runtime.wire.arrays import dtype_name

_BOOL = np.dtype(bool)


class Signature:
    def __init__(self, graph: Graph) -> None:
        hidden = {name for each in graph.shared_variables for name in (each.before, each.after)}
        self._describe(
            tuple(info for info in graph.input_infos if info.name not in hidden),
            tuple(graph.tensors[name] for name in dict.fromkeys(graph.outputs) if name not in hidden),
            graph.input_aliases,
            graph.output_aliases,
        )

    def _describe(
        self,
        inputs: tuple[TensorInfo, ...],
        outputs: tuple[TensorInfo, ...],
        input_aliases: Mapping[str, str],
        output_aliases: Mapping[str, str],
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        own = {info.name: info for info in inputs}
        self._inputs = {alias: own[name] for alias, name in input_aliases.items()} | own
        # Booleans and strings always need a closer look.
        self._exact = [
            (i.name, None if i.dtype in (_BOOL, STRING) else i.dtype, i.shape) for i in self.inputs
        ]
        self._all_outputs = {info.name: info.name for info in self.outputs}
        self.output_names = {**output_aliases, **self._all_outputs}
        """From every name that callers may use to the tensor's own, as is the next."""
        self.input_names = {name: info.name for name, info in self._inputs.items()}

    def seen_as(self, inputs: Mapping[str, TensorInfo], outputs: Mapping[str, TensorInfo]) -> Self:
        """With only these tensors, by their own names, each under the name and shape that is given."""
        dtypes = {info.name: info.dtype for info in self.outputs}
        seen = copy.copy(self)
        seen._describe(
            tuple(inputs.values()),
            tuple(replace(info, dtype=dtypes.get(name, info.dtype)) for name, info in outputs.items()),
            {alias: inputs[own.name].name for alias, own in self._inputs.items() if own.name in inputs},
            {alias: outputs[name].name for alias, name in self.output_names.items() if name in outputs},
        )
        return seen

    def input(self, name: str) -> TensorInfo:
        """By its own name or an alias."""
        if name not in self._inputs:
            raise InputError(
                f"The model has no input {name!r}; it takes {listing(i.name for i in self.inputs)}."
            )
        return self._inputs[name]

    def check_inputs(self, values: Mapping[str, Any]) -> dict[str, Array]:
        """As arrays that engines take, by the tensors' own names. None leaves an optional one out."""
        if type(values) is dict and len(values) == len(self._exact):  # the usual case, at a glance
            for name, dtype, shape in self._exact:
                value = values.get(name)
                if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                    break
            else:
                return dict(values)
        if not hasattr(values, "items"):
            names = listing(info.name for info in self.inputs)
            raise InputError(f"Inputs are a dictionary by name ({names}), not a {type(values).__name__}.")
        arrays = {}
        for name, value in values.items():
            info = self.input(name)
            if info.name in arrays:
                raise InputError(f"The input {info.name!r} is given twice.")
            if value is not None or not info.optional:
                arrays[info.name] = value if info.dtype is None else _as_array(info, value)
        if missing := [info for info in self.inputs if info.name not in arrays and not info.optional]:
            raise InputError(f"The request lacks {'; '.join(map(describe, missing[:12]))}.")
        return arrays

    def check_outputs(self, names: Sequence[str] | None) -> Mapping[str, str]:
        """Each name that the caller asked for, to the tensor's own. Asking for none means all."""
        if not names:
            return self._all_outputs
        for name in (names := [names] if isinstance(names, str) else names):
            if name not in self.output_names:
                raise InputError(f"The model has no output {name!r}; it gives {listing(self._all_outputs)}.")
        return {name: self.output_names[name] for name in names}


def describe(info: TensorInfo) -> str:
    kind = "not a tensor" if info.dtype is None else f"{dtype_name(info.dtype)} {format_shape(info.shape)}"
    return f"the input {info.name!r} ({kind})"


def check_shape(info: TensorInfo, shape: tuple[int, ...]) -> None:
    if not info.admits(shape):
        raise InputError(
            f"The input {info.name!r} has the shape {format_shape(shape)}; "
            f"expected {format_shape(info.shape)}."
        )


def lacks_batch_dimension(signature: Signature) -> str:
    """Why not every tensor can have any number of rows, if that is so."""
    for info in (*signature.inputs, *signature.outputs):
        if info.optional:
            return f"{info.name!r} is optional"
        if info.shape == () or (info.shape and isinstance(info.shape[0], int)):
            return f"{info.name!r} is {format_shape(info.shape)}, with no free first dimension"
    return "" if signature.inputs else "it has no inputs"


def _as_array(info: TensorInfo, value: Any) -> Array:
    array = value if type(value) is np.ndarray else _convert(info, value)
    if info.dtype == STRING and array.dtype.kind in "OSUT":
        array = map_to_bytes(array)
    elif array.dtype != info.dtype:
        assert info.dtype is not None
        raise InputError(f"The input {info.name!r} is {array.dtype}; expected {dtype_name(info.dtype)}.")
    elif array.dtype == _BOOL:  # any byte but 0 is true, while engines count on 0 and 1
        array = np.asarray(array.view(np.uint8) != 0)
    check_shape(info, array.shape)
    return array


def _convert(info: TensorInfo, value: Any) -> Array:
    """Python's numbers and lists take the input's type, so long as no value changes its kind."""
    try:
        if info.dtype is None or hasattr(value, "dtype"):
            return np.asarray(value)
        if info.dtype == STRING:
            return np.asarray(value, STRING)
        natural = np.asarray(value)
        whole = natural.dtype.kind in "iu" and info.dtype.kind in "iu"
        fits = whole or not natural.size or np.can_cast(natural.dtype, info.dtype, "same_kind")
        return np.asarray(value, info.dtype) if fits else natural
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {describe(info)} from this {type(value).__name__}: {error}.") from None
