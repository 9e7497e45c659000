"""What a rule builds with: the target graph so far, and the source's constants."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from dinfer.ir.dialects import constant_value
from dinfer.ir.graph import SMALL_WEIGHT_BYTES, Array, Graph, Layer, Shape, TensorInfo, Weight
from dinfer.ir.graph.names import UniqueNames


class Refusal(Exception):
    """Raised by a rule that cannot build its layer. The text is the reason, such as "it has 6 axes"."""


class Builder:
    """Gathers the layers that rules emit. Each target has a subclass with the operations of its dialect.

    The source's names are never handed out, so a rule may keep them for the tensors that stay the same.
    """

    dialect: ClassVar[str]

    def __init__(self, source: Graph, dry_run: bool = False) -> None:
        self.source = source
        self.dry_run = dry_run
        """Whether only the refusals are wanted. Large constants may then read as zeros."""
        self.layers: list[Layer] = []
        self.tensors: dict[str, TensorInfo] = {}
        self.constants: dict[str, Weight] = {}
        self.current: Layer | None = None
        """The source layer that is being lowered."""
        self._tensor_names = UniqueNames(source.tensors)
        self._layer_names = UniqueNames()

    def new_name(self, wanted: str) -> str:
        """A tensor name that neither graph has yet."""
        return self._tensor_names.claim(wanted)

    def value_of(self, name: str, role: str) -> Array:
        """The value of an operand that has to be a constant. `role` names it in the refusal."""
        if name not in self.source.constants:
            raise Refusal(f"its {role} is computed at run time, and has to be a constant")
        return constant_value(self.source, name)

    def store(self, info: TensorInfo, weight: Weight) -> str:
        """Adds a constant. Given one of the source's weights, it refers to the same bytes."""
        self.tensors[info.name], self.constants[info.name] = info, weight
        return info.name

    def store_array(self, wanted: str, value: Array) -> str:
        return self.store(TensorInfo(self.new_name(wanted), value.dtype, value.shape), Weight.of(value))

    def store_computed(
        self, wanted: str, dtype: np.dtype[Any], shape: Shape, make: Callable[[], Array]
    ) -> str:
        """Adds a constant that is costly to make, such as transposed weights. A dry run does not."""
        length = math.prod(shape) * dtype.itemsize
        skipped = self.dry_run and length > SMALL_WEIGHT_BYTES
        weight = Weight(None, 0, length) if skipped else Weight.of(np.asarray(make(), dtype).reshape(shape))
        return self.store(TensorInfo(self.new_name(wanted), dtype, shape), weight)

    def emit(
        self,
        op_type: str,
        inputs: Sequence[str],
        outputs: Sequence[TensorInfo],
        attributes: Mapping[str, Any] | None = None,
    ) -> Layer:
        """Appends a layer. The first that a rule emits takes the source layer's name."""
        source = self.current
        layer = Layer(
            name=self._layer_names.claim(source.name if source else op_type),
            op=f"{self.dialect}.{op_type}",
            inputs=tuple(inputs),
            outputs=tuple(info.name for info in outputs),
            attributes=attributes or {},
            origins=(source.origins or (source.name,)) if source else (),
        )
        self.layers.append(layer)
        self.tensors.update((info.name, info) for info in outputs)
        return layer

    def other_guesses(self, layer: Layer) -> Iterator[None]:
        """Optional, for a dry run that guesses free sizes: each step gives the layer's operands others."""
        return iter(())

    def refused(self, layer: Layer) -> None:
        """Optional: another backend would run this layer, so later rules meet its results as inputs.

        What its rule had emitted is still there. That does no harm, as no graph is made after a refusal.
        """

    def finish(self) -> Graph:
        """The target graph, with the source's inputs and outputs and less the constants that none reads."""
        source = self.source
        graph = Graph(
            dialect=self.dialect,
            name=source.name,
            inputs=source.inputs,
            outputs=source.outputs,
            layers=(),
            tensors=self.tensors,
            constants=self.constants,
            input_aliases=source.input_aliases,
            output_aliases=source.output_aliases,
        )
        return graph.with_layers(self.layers)
