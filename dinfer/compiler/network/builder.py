"""The part of a network that knows no named layer: its ends, any operator by name, and saving."""

import contextlib
import os
import pkgutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from numpy.typing import ArrayLike, DTypeLike

from dinfer.compiler.network.arguments import (
    Mismatch,
    Operand,
    QuantizationLike,
    describe,
    integers,
    read_dtype,
    read_quantization,
    read_shape,
    read_values,
    require,
)
from dinfer.compiler.network.draft import Draft
from dinfer.compiler.network.emitter import Emitter, Stated
from dinfer.errors import Error, ModelError, UsageError, brief, listing
from dinfer.ir.dialects import get_dialect
from dinfer.ir.graph import Dim, Graph, TensorInfo

# By path, so that a format's libraries are imported only for a network that needs them.
_EMITTERS = {
    "onnx": "dinfer.compiler.network.onnx_layers:OnnxEmitter",
    "tflite": "dinfer.compiler.network.tflite_layers:TfliteEmitter",
}


class Builder:
    def __init__(self, dialect: str = "onnx", *, name: str = "network", opset: int | None = None) -> None:
        """
        Args:
            dialect: "onnx", or "tflite" for layers that compute on quantized tensors.
            name: What the network is called when it is served.
            opset: The version of ONNX's operators: 20, or a later one.
        """
        if dialect not in _EMITTERS:
            raise UsageError(f"A network's dialect is one of {listing(_EMITTERS)}, not {dialect!r}.")
        self._emitter: type[Emitter] = pkgutil.resolve_name(_EMITTERS[dialect])
        self._draft = Draft(dialect, self._emitter.graph_details(opset))
        self._name = name

    @property
    def dialect(self) -> str:
        return self._draft.dialect

    @property
    def name(self) -> str:
        return self._name

    def input(
        self,
        name: str,
        shape: Sequence[Dim],
        dtype: DTypeLike = "float32",
        *,
        quantization: QuantizationLike | None = None,
    ) -> TensorInfo:
        """A free dimension is None, or a name."""
        with self._adding("input", name=name, quantization=quantization) as call:
            sizes = read_shape(shape)
            if self.dialect == "tflite":  # which has no names for them
                sizes = tuple(dim if isinstance(dim, int) else None for dim in sizes)
            (info,) = call.commit(
                [call.declare(TensorInfo(call.name, read_dtype(dtype), sizes, call.quantization))]
            )
            self._draft.inputs.append(info.name)
            return info

    def constant(
        self,
        value: ArrayLike,
        dtype: DTypeLike | None = None,
        *,
        name: str | None = None,
        quantization: QuantizationLike | None = None,
    ) -> TensorInfo:
        """The values are copied. Those of a quantized constant are the stored integers.

        An array keeps its type. Python's floats become float32, and its integers int64, or int32 in TFLite.
        """
        with self._adding("constant", name=name, quantization=quantization) as call:
            return call.commit([call.constant(read_values(value, dtype, call.whole), call.quantization)])[0]

    def output(self, tensor: TensorInfo, name: str | None = None) -> None:
        """Makes a tensor the next output, under its own name or under `name`."""
        draft = self._draft
        keeps_name = isinstance(tensor, TensorInfo) and name in (None, tensor.name)
        with self._adding("output", name=None if keeps_name else name) as call:
            require(isinstance(tensor, TensorInfo), f"it must be one tensor, not a {type(tensor).__name__}")
            own = call.operand(tensor).name
            if keeps_name:
                require(own not in draft.outputs, "it is an output already, so give it another name")
                draft.outputs[own] = own
            elif own in draft.outputs or own in draft.constants or own in draft.inputs:
                call.commit([call.copy(tensor)])  # a tensor has only one name
                draft.outputs[call.name] = call.name
            else:
                draft.outputs[own] = call.name
                draft.names.add(call.name)

    @overload
    def layer(
        self,
        op: str,
        inputs: Sequence[Operand | None],
        attributes: Mapping[str, Any] | None = None,
        *,
        outputs: None = None,
        **options: Any,
    ) -> TensorInfo: ...

    @overload
    def layer(
        self,
        op: str,
        inputs: Sequence[Operand | None],
        attributes: Mapping[str, Any] | None = None,
        *,
        outputs: int | Sequence[Mapping[str, Any]],
        **options: Any,
    ) -> tuple[TensorInfo, ...]: ...

    def layer(
        self,
        op: str,
        inputs: Sequence[Operand | None],
        attributes: Mapping[str, Any] | None = None,
        *,
        outputs: int | Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> TensorInfo | tuple[TensorInfo, ...]:
        """Any operator of the dialect, as its format defines it: "Erf", "com.microsoft:Gelu", "GATHER".

        TFLite's custom operators are "CUSTOM:Name", with the attribute `custom_options`. No operator with
        a body or a variable can be built.

        Args:
            inputs: None leaves out an optional one.
            attributes: By their names in the format's schema. In TFLite an enum may be named, and one that
                is left out has the schema's default, which is mostly 0, even for SOFTMAX's `beta`.
            outputs: For a tuple of results: how many, or a dict for each of what is stated about it.
            options: `name` and `hint`; and the result's `dtype`, `shape` and `quantization`, to state what
                cannot be inferred, as for a custom operator or TFLite's CAST.
        """
        op_type = str(op).removeprefix(f"{self.dialect}.")
        with self._adding(op_type, name=options.pop("name", None), hint=options.pop("hint", None)) as call:
            require(isinstance(inputs, list | tuple), "its inputs must be given as a list")
            require(isinstance(attributes, Mapping | None), "its attributes must be given as a dict")
            if not isinstance(outputs, Sequence):
                each: Sequence[Any] = [{}] * integers(1 if outputs is None else outputs, "outputs")[0]
            else:
                each = outputs
            require(
                each and all(isinstance(e, Mapping) for e in each), "outputs is a count, or a dict for each"
            )
            stated = [_read_stated(**{**options, **entry}) for entry in each]
            operands = [None if given is None else call.operand(given) for given in inputs]
            results = call.commit(call.emit(op_type, operands, attributes or {}, stated))
            return results[0] if outputs is None else results

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an ordinary .onnx or .tflite file. Hints are not kept."""
        graph, target = graph_of(self), Path(path)
        if target.suffix[1:] in _EMITTERS and target.suffix[1:] != self.dialect:
            raise UsageError(f"The network's dialect is {self.dialect}, so it cannot be saved as {target}.")
        try:
            if (target := target.resolve()).exists() and not target.is_file():
                raise UsageError(f"Cannot write {os.fspath(path)}: it is not a regular file.")
            # A model that was loaded from this path maps the old file, so that is replaced and not changed.
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                get_dialect(self.dialect).write(graph, Path(folder, target.name))
                for written in list(Path(folder).iterdir()):  # very large weights get a file of their own
                    written.replace(target.with_name(written.name))
        except OSError as error:
            raise UsageError(f"Cannot write {os.fspath(path)}: {error.strerror}.") from error

    @contextlib.contextmanager
    def _adding(
        self,
        kind: str,
        /,
        name: str | None = None,
        hint: str | None = None,
        quantization: QuantizationLike | None = None,
        **unknown: Any,
    ) -> Iterator[Emitter]:
        """One call. Until it commits, the network is as it was."""
        call = None
        try:
            require(not unknown, f"it has no argument {listing(unknown)}")
            for text in (name, hint):
                require(text is None or (isinstance(text, str) and text), f"{text!r} is not a name")
            require(name not in self._draft.names, "that name is taken")
            call = self._emitter(
                self._draft, name or self._draft.fresh_name(kind), hint, read_quantization(quantization)
            )
            yield call
        except (Mismatch, Error) as problem:
            what = kind if name is None else f"{kind} {name!r}"
            operands = f" of {', '.join(map(describe, call.operands))}" if call and call.operands else ""
            raise UsageError(f"Cannot build {what}{operands}: {brief(problem).rstrip('.')}.") from None


def graph_of(network: Builder) -> Graph:
    if not network._draft.outputs:
        raise ModelError(f"The network {network.name!r} has no output; mark one with `output`.")
    return network._draft.graph(network.name)


def _read_stated(
    dtype: DTypeLike | None = None,
    shape: Sequence[Dim] | None = None,
    quantization: QuantizationLike | None = None,
    **unknown: Any,
) -> Stated:
    require(not unknown, f"it has no argument {listing(unknown)}; an operator's own go in `attributes`")
    return Stated(
        None if dtype is None else read_dtype(dtype),
        None if shape is None else read_shape(shape),
        read_quantization(quantization),
    )
