"""Layers, and the graphs made of them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from dinfer.ir.graph.tensor import Array, Dim, Shape, TensorInfo
from dinfer.ir.graph.weight import MappedFile, Weight

BOUNDARY_INPUTS = "boundary_inputs"
"""In a partition's `details`: the inputs that another partition computes. Their shapes are only expected."""


@dataclass(frozen=True, eq=False)
class Layer:
    """One operator of a model, with the layout and the meaning that its own format gives it."""

    name: str
    op: str
    """The dialect, then the file's own operator: `onnx.Conv`, `onnx.com.microsoft:Gelu`, `tflite.CONV_2D`."""
    inputs: tuple[str, ...]
    """Tensor names. An optional operand that is left out is the empty string, here and in `outputs`."""
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The operator's options by their names in the format's schema. A body (of If or WHILE) is a Graph."""
    captures: tuple[str, ...] = ()
    """Tensors that the layer reads though they are not operands, such as those that its bodies use."""
    details: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What else the file said, as plain data that only the dialect reads."""
    hint: str | None = None
    """The name of the backend that the planner tries first for this layer."""
    origins: tuple[str, ...] = ()
    """The names of the model's layers that the optimizer made it from. Empty if it is as the model has it."""

    @cached_property
    def op_type(self) -> str:
        """The operator without its dialect."""
        return self.op.partition(".")[2]

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Each tensor that the layer needs, once."""
        return tuple(dict.fromkeys(name for name in self.inputs + self.captures if name))

    @cached_property
    def writes(self) -> tuple[str, ...]:
        return tuple(name for name in self.outputs if name)

    @cached_property
    def bodies(self) -> tuple["Graph", ...]:
        return tuple(
            item
            for value in self.attributes.values()
            for item in (value if isinstance(value, tuple) else (value,))
            if isinstance(item, Graph)
        )

    def walk(self) -> Iterator["Layer"]:
        """This layer and every layer inside it."""
        yield self
        for body in self.bodies:
            for layer in body.layers:
                yield from layer.walk()


@dataclass(frozen=True, eq=False, slots=True)
class State:
    """A value that is kept between the runs of one sequence.

    A run finds it in the tensor `before` and leaves it in `after`. They are the same tensor where an
    operator updates its operand in place.
    """

    before: str
    after: str
    initial: Weight
    initial_shape: Shape | None = None
    """Needed only if `before` has a free size."""


@dataclass(frozen=True, eq=False, slots=True)
class SharedVariable:
    """State that the signatures of one file have in common. They may run apart, so it travels with each step.

    `before` is the input that gives it to every signature that uses it. `after` is the output in which this
    one leaves it, or empty if this one never changes it. Callers see neither.
    """

    before: str
    after: str
    initial: Array = field(repr=False)


@dataclass(frozen=True, eq=False)
class Graph:
    """A model, a subgraph of one, or the body of a layer. Layers stand in an order in which they can run.

    `dialect` is "onnx" or "tflite". `inputs` and `outputs` are names in `tensors`. Each item of `state` is
    read from its tensor `before`, and left in `after` for the sequence's next run.
    """

    dialect: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layers: tuple[Layer, ...] = field(repr=False)
    tensors: Mapping[str, TensorInfo] = field(repr=False)
    constants: Mapping[str, Weight] = field(default_factory=dict, repr=False)
    state: tuple[State, ...] = ()
    input_aliases: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Further names by which a caller may give an input (a TFLite signature's), to the tensor's own."""
    output_aliases: Mapping[str, str] = field(default_factory=dict, repr=False)
    details: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What else the file said, as plain data that only the dialect reads."""
    shared_variables: tuple[SharedVariable, ...] = ()
    """All those of its file, if it is served together with the file's other signatures."""
    file: MappedFile | None = field(default=None, repr=False)
    """For a whole model, the file as it was when the model was read."""
    optional_inputs: Mapping[str, TensorInfo] = field(default_factory=dict, repr=False)
    """What the file lets a caller leave out, each as it would be given. One that has a default value is
    a constant, unless a configuration makes it an input."""
    defaults: Mapping[str, Array] = field(default_factory=dict, repr=False)
    """The values of such inputs when they are left out. Any other optional input is then None."""
    declared_shapes: Mapping[str, tuple[Dim, ...] | None] = field(default_factory=dict, repr=False)
    """Of the outputs, as the file states them. `tensors` has what was inferred."""
    controls: tuple[str, ...] = field(default=(), repr=False)
    """The inputs that tell a run its place in a sequence."""

    @property
    def input_infos(self) -> tuple[TensorInfo, ...]:
        """Each input once, as a caller gives it."""
        return tuple(self.optional_inputs.get(n) or self.tensors[n] for n in dict.fromkeys(self.inputs))

    @property
    def left_out(self) -> dict[str, Any]:
        """What the layers get for each optional input that a caller leaves out."""
        return {name: self.defaults.get(name) for name in self.inputs if name in self.optional_inputs}

    @cached_property
    def producers(self) -> Mapping[str, Layer]:
        return {name: layer for layer in self.layers for name in layer.writes}

    @cached_property
    def consumers(self) -> Mapping[str, Sequence[Layer]]:
        """The layers that read each tensor. A tensor that none reads is absent."""
        found: dict[str, list[Layer]] = {}
        for layer in self.layers:
            for name in layer.reads:
                found.setdefault(name, []).append(layer)
        return found

    @cached_property
    def positions(self) -> Mapping[Layer, int]:
        return {layer: index for index, layer in enumerate(self.layers)}

    @cached_property
    def results(self) -> frozenset[str]:
        """The tensors that must outlive a run: outputs and state."""
        return frozenset(self.outputs) | {state.after for state in self.state}

    def initial_info(self, state: State) -> TensorInfo:
        """What the first run of a sequence finds in `state.before`."""
        info = self.tensors[state.before]
        return info if state.initial_shape is None else replace(info, shape=state.initial_shape)

    def weights(self) -> Iterator[Weight]:
        """Every weight, those of bodies and the initial state included."""
        yield from self.constants.values()
        yield from (state.initial for state in self.state)
        for layer in self.layers:
            for body in layer.bodies:
                yield from body.weights()

    def subgraph(self, layers: Sequence[Layer], outputs: Iterable[str], name: str = "") -> "Graph":
        """`layers` as a graph of their own, with the constants and state that they use.

        Whatever else they read from outside becomes an input.
        """
        touched = dict.fromkeys(tensor for layer in layers for tensor in layer.reads + layer.writes)
        state = tuple(item for item in self.state if item.before in touched or item.after in touched)
        touched.update(dict.fromkeys(tensor for item in state for tensor in (item.before, item.after)))
        constants = {tensor: self.constants[tensor] for tensor in touched if tensor in self.constants}
        inside = {tensor for layer in layers for tensor in layer.writes} | {item.before for item in state}
        return Graph(
            dialect=self.dialect,
            name=name or self.name,
            inputs=tuple(tensor for tensor in touched if tensor not in inside and tensor not in constants),
            outputs=tuple(outputs),
            layers=tuple(layers),
            tensors={tensor: self.tensors[tensor] for tensor in touched},
            constants=constants,
            state=state,
            details=self.details,
        )

    def with_layers(self, layers: Iterable[Layer], constants: Mapping[str, Weight] | None = None) -> "Graph":
        """This graph with other layers and further constants, less whatever nothing uses any more."""
        layers = tuple(layers)
        used = {tensor for layer in layers for tensor in layer.reads + layer.writes}
        used.update(self.inputs, self.results, (state.before for state in self.state))
        weights = {**self.constants, **(constants or {})}
        return replace(
            self,
            layers=layers,
            tensors={name: info for name, info in self.tensors.items() if name in used},
            constants={name: weight for name, weight in weights.items() if name in used},
        )
