"""What the rest of dinfer may ask about a file format and its operators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from pathlib import Path

from dinfer.ir.dialects.patterns import Patterns
from dinfer.ir.graph import Array, Graph, Layer, MappedFile, Shape, TensorInfo, Weight

Classes = Mapping[str, tuple[str, ...]]
"""For outputs of scores, the class of each column."""

EqualSizes = tuple[tuple[tuple[str, int], ...], ...]
"""Groups of dimensions, each given by an input's name and an axis."""


class Trait(Flag):
    """Facts about a layer that passes and the planner act on."""

    NONE = 0
    RANDOM = auto()
    """Equal inputs may give other outputs (as far as is known), so it is never folded or duplicated."""
    HIDDEN_STATE = auto()
    """It uses state that the engine holds out of sight. All such layers stay together, and in order."""
    QUANTIZE = auto()
    DEQUANTIZE = auto()
    OPENS_INTEGER_GROUP = auto()
    """Its outputs are the inside of a quantized pattern that engines fuse with their consumers."""
    AMPLIFIES_ROUNDING = auto()
    """It quantizes floats whose last digit depends on what the engine has fused before it."""
    ACTIVATION = auto()
    """Engines fuse it into the layer before."""
    SHAPE_OF = auto()
    """It reads only its input's shape, and the dialect's static shapes can be relied on to give it."""
    HEAVY = auto()
    """A convolution, matrix product or recurrent layer: where a fused pattern starts."""


@dataclass(frozen=True)
class ModelFile:
    path: Path
    content: MappedFile
    fetch: Callable[[str], MappedFile]
    """Gives a file that the model names, relative to its folder. A ModelError ends a sentence about it."""


@dataclass(frozen=True)
class RowIndependence:
    problem: str
    """Why a row's answer may depend on the rest of its batch. Empty if it is proven not to."""
    equal_sizes: EqualSizes = ()
    """The proof holds only for requests in which each of these groups has one size."""


class Dialect(ABC):
    name: str
    engine: str
    """The backend that runs this format by default."""
    platform: str
    """The format's name in the Open Inference Protocol."""
    patterns: Patterns
    """Its answers to the optimizer."""

    @abstractmethod
    def read(self, file: ModelFile) -> Mapping[str, Graph]:
        """The file's validated graphs by signature, the default one first."""

    @abstractmethod
    def write(self, graph: Graph, path: Path) -> None:
        """Writes any graph of this dialect as a model that the format's engine runs."""

    @abstractmethod
    def decode(self, info: TensorInfo, weight: Weight) -> Array:
        """A constant's value, dense and with one array element per value. It may be a read-only view."""

    @abstractmethod
    def traits(self, graph: Graph, layer: Layer) -> Trait: ...

    @abstractmethod
    def is_identity(self, graph: Graph, layer: Layer) -> bool:
        """Whether the layer's one output is always its first input."""

    @abstractmethod
    def multiplies(self, layer: Layer, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
        """The multiply-accumulates of a HEAVY layer whose operands have these shapes."""

    @abstractmethod
    def typical_shapes(self, graph: Graph, inputs: Mapping[str, Shape]) -> Mapping[str, Shape]:
        """An estimate of each tensor's shape, for costs. `inputs` may give the shapes of some inputs."""

    def infer(self, graph: Graph) -> Graph:
        """The graph with the types and shapes that can be worked out from its inputs and constants."""
        return graph

    def scores_as_tensors(self, graph: Graph) -> tuple[Graph, Classes]:
        """The graph with a tensor for each output that maps classes to scores, which only Python can take."""
        return graph, {}

    def row_independence(self, graph: Graph) -> RowIndependence:
        """Whether requests may be joined and split along the first axis of every input and output."""
        return RowIndependence(f"rows cannot be followed through a {self.name} graph")

    def keeps_state(self, graph: Graph) -> bool:
        """Whether a run can affect the next one of its sequence."""
        return bool(graph.state)

    def expose_state(self, graph: Graph) -> Graph:
        """The graph with as much as possible of its hidden state turned into `Graph.state`."""
        return graph

    def isolate_state(self, graph: Graph) -> Graph:
        """The graph with the copies that let it be cut wherever its state allows.

        A state's readers share a partition with its writer, as do all the layers between them. So each
        state gets a writer of its own, and a reader that the writer does not depend on reads a copy.
        """
        return graph

    def share_variables(self, graphs: Mapping[str, Graph]) -> Mapping[str, Graph]:
        """A file's signatures, with the state that they have in common as `Graph.shared_variables`."""
        return graphs
