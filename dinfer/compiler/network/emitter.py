"""What one call adds to a network. It is kept apart until the call has succeeded."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from dinfer.compiler.network.arguments import Operand, check_quantization, read_values, require
from dinfer.compiler.network.draft import Draft, renamed
from dinfer.compiler.network.window import Window
from dinfer.ir.dialects import get_dialect
from dinfer.ir.graph import Array, Dim, Layer, Quantization, TensorInfo, Weight


@dataclass(frozen=True)
class Stated:
    """What the caller says of a result. The rest is inferred."""

    dtype: np.dtype[Any] | None = None
    shape: tuple[Dim, ...] | None = None
    quantization: Quantization | None = None


class Emitter(ABC):
    """A dialect's subclass spells each named layer in its operators. Arguments arrive checked."""

    whole: ClassVar[DTypeLike]
    """The type in which the dialect's operators take sizes and indices."""

    def __init__(self, draft: Draft, name: str, hint: str | None, quantization: Quantization | None) -> None:
        self.name, self.hint = name, hint
        self.quantization = quantization
        """What the caller wants for the result."""
        self.operands: list[TensorInfo] = []
        """For messages."""
        self.details = dict(draft.details)
        self._draft = draft
        self._tensors: dict[str, TensorInfo] = {}
        self._constants: dict[str, Weight] = {}
        self.weights = ChainMap(self._constants, draft.constants)
        self._layers: list[Layer] = []
        self._names = {name}
        self._main: Layer | None = None

    def operand(self, given: Operand, dtype: DTypeLike | None = None) -> TensorInfo:
        """Plain values become a constant, of `dtype` if that is given."""
        if isinstance(given, TensorInfo):
            require(self._draft.tensors.get(given.name) is given, f"{given.name!r} is not from this network")
            self.operands.append(given)
        else:
            self.operands.append(self.constant(read_values(given, dtype, self.whole)))
        return self.operands[-1]

    def declare(self, info: TensorInfo) -> TensorInfo:
        check_quantization(info)
        self._tensors[info.name] = info
        return info

    def constant(self, value: Array, quantization: Quantization | None = None) -> TensorInfo:
        info = self.declare(TensorInfo(self._claim("/constant"), value.dtype, value.shape, quantization))
        self._constants[info.name] = self.encode(value)
        return info

    def indices(self, values: Any) -> TensorInfo:
        return self.constant(read_values(values, self.whole, self.whole))

    def value_of(self, info: TensorInfo) -> Array | None:
        weight = self.weights.get(info.name)
        return None if weight is None else get_dialect(self._draft.dialect).decode(info, weight)

    def emit(
        self,
        op: str,
        inputs: Sequence[TensorInfo | None],
        attributes: Mapping[str, Any],
        stated: Sequence[Stated],
        is_helper: bool = False,
    ) -> list[TensorInfo]:
        """Adds one operator. The last one that is not a helper gets the call's name."""
        outputs = tuple(self._claim(f"/{op}") for _ in stated)
        names = tuple(info.name if info else "" for info in inputs)
        layer = Layer(outputs[0], f"{self._draft.dialect}.{op}", names, outputs, attributes, hint=self.hint)
        layer, results = self.complete(layer, inputs, stated)
        self._layers.append(layer)
        if not is_helper:
            self._main = layer
        return [self.declare(info) for info in results]

    def commit(self, results: Sequence[TensorInfo]) -> tuple[TensorInfo, ...]:
        """Gives the results the call's name, and moves everything into the network."""
        names = {
            info.name: self.name if len(results) == 1 else self._claim(f":{place}")
            for place, info in enumerate(results)
        }
        draft = self._draft
        for old, info in self._tensors.items():
            draft.tensors[names.get(old, old)] = replace(info, name=names.get(old, old))
        draft.constants.update((names.get(old, old), weight) for old, weight in self._constants.items())
        for layer in self._layers:
            draft.layers.append(
                renamed(replace(layer, name=self.name) if layer is self._main else layer, names)
            )
        draft.names |= self._names
        draft.details = self.details
        return tuple(draft.tensors[name] for name in names.values())

    def _claim(self, suffix: str) -> str:
        name, number = self.name + suffix, 1
        while name in self._names or name in self._draft.names:
            number += 1
            name = f"{self.name}{suffix}_{number}"
        self._names.add(name)
        return name

    @staticmethod
    @abstractmethod
    def graph_details(opset: int | None) -> dict[str, Any]: ...

    @abstractmethod
    def encode(self, value: Array) -> Weight: ...

    @abstractmethod
    def complete(
        self, layer: Layer, inputs: Sequence[TensorInfo | None], stated: Sequence[Stated]
    ) -> tuple[Layer, list[TensorInfo]]:
        """The layer as the dialect's reader would give it, and its results."""

    def admit(self, operand: TensorInfo) -> None:
        """Refuses an operand that the dialect's named layers cannot compute on."""
        require(operand.dtype is not None, f"{operand.name!r} is not a tensor")

    @abstractmethod
    def copy(self, x: TensorInfo) -> TensorInfo: ...

    @abstractmethod
    def elementwise(self, kind: str, operands: Sequence[TensorInfo], **attributes: Any) -> TensorInfo:
        """`kind` is the name of the network's method, here and in `reduce`."""

    @abstractmethod
    def convolve(
        self, x: TensorInfo, weights: TensorInfo, bias: TensorInfo | None, window: Window, depthwise: bool
    ) -> TensorInfo: ...

    @abstractmethod
    def fully_connect(self, x: TensorInfo, weights: TensorInfo, bias: TensorInfo | None) -> TensorInfo: ...

    @abstractmethod
    def max_pool(self, x: TensorInfo, window: Window) -> TensorInfo: ...

    @abstractmethod
    def average_pool(self, x: TensorInfo, window: Window, count_padding: bool) -> TensorInfo: ...

    @abstractmethod
    def reduce(self, kind: str, x: TensorInfo, axes: Sequence[int], keepdims: bool) -> TensorInfo: ...

    @abstractmethod
    def softmax(self, x: TensorInfo, axis: int) -> TensorInfo: ...

    @abstractmethod
    def quantize(self, x: TensorInfo, dtype: np.dtype[Any], quantization: Quantization) -> TensorInfo: ...

    @abstractmethod
    def dequantize(self, x: TensorInfo) -> TensorInfo: ...

    @abstractmethod
    def split(self, x: TensorInfo, parts: int | Sequence[int], axis: int) -> list[TensorInfo]: ...

    @abstractmethod
    def concat(self, parts: Sequence[TensorInfo], axis: int) -> TensorInfo: ...

    @abstractmethod
    def reshape(self, x: TensorInfo, shape: Sequence[int]) -> TensorInfo: ...

    @abstractmethod
    def transpose(self, x: TensorInfo, order: Sequence[int]) -> TensorInfo: ...
