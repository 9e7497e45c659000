"""What a kernel builder is given, and the tables that hold the builders.

A builder takes a `Site`. It raises `Refusal` for anything that it does not implement, and otherwise
returns the kernel: a function from the layer's operands, then its captures, to an array or a tuple of
them. An operand that is left out is None. A kernel never writes to an operand, though it may return a
view of one, and raises ValueError or IndexError when the operands' values or shapes are at fault.

A layer with hidden state, or a body that has state, gets one more capture, the `Memory`, and always runs.
The first line of a builder's docstring, if it has one, tells users its limits.
"""

import importlib
import pkgutil
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from dinfer.ir.dialects.tflite.per_channel import misplaced_scales
from dinfer.ir.graph import Array, Graph, Layer, TensorInfo

Kernel: TypeAlias = Callable[..., Any]
Builder: TypeAlias = Callable[["Site"], Kernel]
Body: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], tuple[Any, ...]]
"""From a body's inputs and the values of its layer's captures, to its outputs."""
Memory: TypeAlias = dict[Hashable, Any]
"""A sequence's hidden state. Kernels replace its values and never change one, so copies may share them."""
Count: TypeAlias = int | tuple[int, int] | None
"""How many operands there may be: exactly so many, the fewest and the most, or any number."""
Prepared = TypeVar("Prepared")

_DIALECTS = ("onnx", "tflite")


class Refusal(Exception):
    """The reason why a layer cannot run here."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


class ScopeView(Protocol):
    @property
    def model(self) -> Graph: ...

    @property
    def tensors(self) -> Mapping[str, TensorInfo]: ...

    @property
    def variables(self) -> Collection[str]: ...

    def constant(self, name: str) -> Array | None: ...

    def body(self, graph: Graph, captures: Sequence[str]) -> Body: ...


class Site:
    """One layer, as its builder sees it.

    It shows no operand's value, so a builder cannot accept a layer at planning time, when weights are
    absent, and refuse it later.
    """

    def __init__(self, layer: Layer, scope: ScopeView) -> None:
        self.layer = layer
        self.options = layer.attributes
        self.tensors = scope.tensors
        self.model_details = scope.model.details
        self.outputs = [scope.tensors.get(name) or TensorInfo(name) for name in layer.outputs]
        self.output_dtypes: list[np.dtype[Any] | None] = [info.dtype for info in self.outputs]
        """A builder fills in those that it knows and the dialect does not."""
        self.absorbed: set[int] = set()
        self.updated: list[str] = []
        self._scope = scope

    @property
    def output(self) -> TensorInfo:
        return self.outputs[0]

    def option(self, name: str) -> Any:
        """An option that has no default."""
        require(name in self.options, f"it has no {name}")
        return self.options[name]

    def optional_input(self, index: int) -> TensorInfo | None:
        name = self.layer.inputs[index] if index < len(self.layer.inputs) else ""
        return (self._scope.tensors.get(name) or TensorInfo(name)) if name else None

    def input(self, index: int) -> TensorInfo:
        info = self.optional_input(index)
        if info is None:
            raise Refusal(f"its operand {index} is missing")
        return info

    @property
    def inputs(self) -> list[TensorInfo]:
        """Every operand, for operators that have no optional ones."""
        return [self.input(index) for index in range(len(self.layer.inputs))]

    def prepare(self, index: int, convert: Callable[[Array], Prepared]) -> Callable[[Array], Prepared]:
        """`convert`, for the kernel to apply to operand `index`.

        If that operand depends only on constants, it is converted once, now. The original is then let go
        and the kernel gets None in its place, so the kernel must use it through this function alone.
        """
        value = self._scope.constant(self.input(index).name)
        if value is None:
            return convert
        prepared = convert(value)
        self.absorbed.add(index)
        return lambda _operand: prepared

    def with_options(self, options: Mapping[str, Any]) -> "Site":
        """The same layer with other options, for a builder that hands part of its work to another."""
        return Site(replace(self.layer, attributes=options), self._scope)

    def updates(self, *indices: int) -> None:
        """These operands are state that changes in place: their new values follow the kernel's outputs."""
        for name in (self.input(index).name for index in indices):
            require(name in self._scope.variables, f"its state {name!r} is not a variable")
            self.updated.append(name)

    def body(self, option: str) -> Body:
        """The graph in an option, ready to call. A refusal inside it is this layer's."""
        graph = self.option(option)
        try:
            return self._scope.body(graph, self.layer.captures)
        except Refusal as refusal:
            raise Refusal(f"in its {option}, {refusal}") from None


class KernelTable:
    """One dialect's builders, by operator."""

    def __init__(self, fallback: Builder | None = None, strings_are_text: bool = False) -> None:
        self.strings_are_text = strings_are_text
        self.builders: dict[str, tuple[Builder, Count, Count]] = {}
        self._fallback = fallback

    def register(
        self, *op_types: str, inputs: Count = None, outputs: Count = 1
    ) -> Callable[[Builder], Builder]:
        def add(builder: Builder) -> Builder:
            self.builders.update(dict.fromkeys(op_types, (builder, inputs, outputs)))
            return builder

        return add

    def operators(self) -> dict[str, str]:
        """Each operator that has a builder of its own, in alphabetical order, with any stated limits."""
        return {
            op_type: (builder.__doc__ or "").strip().partition("\n")[0]
            for op_type, (builder, _, _) in sorted(self.builders.items())
        }

    def build(self, site: Site) -> Kernel:
        layer = site.layer
        builder, inputs, outputs = self.builders.get(layer.op_type, (self._fallback, None, None))
        if builder is None:
            raise Refusal(f"there is no kernel for {layer.op_type}")
        _check_count("inputs", len(layer.inputs), inputs)
        _check_count("outputs", len(layer.outputs), outputs)
        kernel = builder(site)
        if reason := misplaced_scales(site.tensors, layer):
            raise Refusal(reason)
        return kernel


def _check_count(what: str, found: int, allowed: Count) -> None:
    if allowed is None:
        return
    fewest, most = (allowed, allowed) if isinstance(allowed, int) else allowed
    if not fewest <= found <= most:
        expected = most if fewest == most else f"{fewest} to {most}"
        raise Refusal(f"it has {found} {what}, not {expected}")


@cache
def kernel_table(dialect: str) -> KernelTable:
    """Imports every module of the dialect's package, so that a new file of kernels is listed nowhere."""
    if dialect not in _DIALECTS:
        return KernelTable()
    package = importlib.import_module(f"{__package__}.{dialect}_kernels")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    table: KernelTable = package.KERNELS
    return table
