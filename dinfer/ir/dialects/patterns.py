"""What the optimizer's rewrites ask a dialect. Each dialect answers each group with one module.

A question gives None or False for a layer that it is not about, or that it cannot be sure of. It looks at
a graph's tensors, constants and details but never at its layers, which a rewrite is in the middle of
changing. A layer that a dialect makes from another keeps that one's name, outputs and hint.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, Protocol, TypeAlias

from dinfer.ir.graph import Array, Graph, Layer, Shape, TensorInfo

Permutation: TypeAlias = tuple[int, ...]
"""Axis `i` of the result is axis `permutation[i]` of the source."""
KnownShape: TypeAlias = tuple[int | None, ...]
"""A rank, and the sizes that hold for every request."""
Store: TypeAlias = Callable[[str, Array], str]
"""Adds a constant to the graph under a name like the one given, and returns the name."""
Feeder: TypeAlias = Callable[[Layer, str], Layer | None]
"""The layer that makes an operand for the given layer alone, if the two may be merged."""

IN_FLOAT32 = "in_float32"
"""In a partition's `details`: the names of its `float32_layers`, as they were found in the whole model."""


@dataclass(frozen=True)
class Padding:
    amounts: tuple[tuple[int, int], ...]
    """Before and after each axis. None is negative."""
    value: float
    """As it is stored, so for quantized data not the real value."""


@dataclass(frozen=True)
class BatchNorm:
    """`source * scale + shift`, where `scale` and `shift` hold one value for each channel."""

    layers: tuple[Layer, ...]
    source: str
    scale: Array
    shift: Array


class HalfRole(Enum):
    """What reducing a model to float16 does with a float32 layer."""

    NONE = auto()
    STORES = auto()
    """Its constants are stored as float16, and widened for it."""
    COMPUTES = auto()
    """All its float operands and its result become float16."""
    FOLLOWS = auto()
    """As COMPUTES, but only where every operand that it does not have as a constant is float16 already."""


class Layout(Protocol):
    """Layers that rearrange their first operand, and leave its values and quantization as they are."""

    def known_shapes(self, graph: Graph) -> Mapping[str, KnownShape]:
        """The shapes that a rewrite may rely on. This alone is asked of a whole graph."""

    def permutation(self, graph: Graph, layer: Layer) -> Permutation | None: ...

    def with_permutation(self, transpose: Layer, source: str, order: Permutation, store: Store) -> Layer: ...

    def permuted(self, info: TensorInfo, order: Permutation) -> TensorInfo | None:
        """The description of a tensor's transpose."""

    def is_reshape(self, graph: Graph, layer: Layer) -> bool:
        """Whether it changes only the shape. A squeeze does, for one."""

    def states_shape(self, graph: Graph, reshape: Layer) -> bool:
        """Whether it gives the same result for any input that has the same elements."""

    def as_reshape(self, graph: Graph, layer: Layer, source: str, shape: Shape, store: Store) -> Layer | None:
        """One size in `shape` may be -1."""


class Elementwise(Protocol):
    def is_elementwise(self, graph: Graph, layer: Layer) -> bool:
        """Whether each result comes from the operands at its own place, all broadcast as in NumPy."""

    def broadcast_target(self, graph: Graph, layer: Layer) -> Shape | None:
        """The constant shape against which the layer broadcasts its first operand."""

    def extremum(self, graph: Graph, layer: Layer) -> Literal["max", "min"] | None: ...

    def as_clamp(
        self, graph: Graph, layer: Layer, source: str, limits: tuple[float, float], store: Store
    ) -> Layer | None:
        """For float32."""


class Windows(Protocol):
    """Convolution and pooling, and the layers that they can absorb."""

    def padding(self, graph: Graph, layer: Layer) -> Padding | None:
        """What the layer puts around its first operand, if that is one constant value."""

    def with_padding(
        self, graph: Graph, layer: Layer, padding: Padding, shapes: Mapping[str, KnownShape]
    ) -> Layer | None:
        """The layer as it would be if it first padded its first operand so."""

    def batch_norm(self, graph: Graph, last: Layer, feeder: Feeder) -> BatchNorm | None:
        """The batch normalization that ends with this layer."""

    def filter_axis(self, graph: Graph, layer: Layer) -> int | None:
        """The axis of the output channels in the weights of a convolution that has no activation.

        Its operands are data, weights and perhaps a bias.
        """

    def ending_as(self, convolution: Layer, last: Layer) -> Layer:
        """The convolution with the outputs of a batch normalization's last layer, and any activation."""


class Precision(Protocol):
    def is_conversion(self, graph: Graph, layer: Layer) -> bool:
        """Whether it only gives its operand another type."""

    def conversion(self, name: str, source: TensorInfo, result: TensorInfo) -> Layer: ...

    def half_role(self, graph: Graph, layer: Layer) -> HalfRole: ...

    def float32_layers(self, graph: Graph) -> frozenset[str]:
        """The float16 layers that the format's engine runs in float32, with no rounding between them.

        They are given by name. This and the next are asked of a whole graph.
        """

    def widened(self, graph: Graph) -> Graph:
        """The graph with those as float32 layers, which any engine then runs so."""


@dataclass(frozen=True)
class Patterns:
    layout: Layout
    elementwise: Elementwise
    windows: Windows
    precision: Precision
