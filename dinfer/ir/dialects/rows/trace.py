"""Follows the batch axis through a graph's layers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from dinfer.ir.dialects import Trait, get_dialect
from dinfer.ir.dialects.constants import plain_value
from dinfer.ir.dialects.dialect import EqualSizes, RowIndependence
from dinfer.ir.dialects.rows.sizes import BATCH, Kind, Size, unknown
from dinfer.ir.dialects.rows.values import (
    ACROSS_ROWS,
    MOST_ITEMS,
    NO_RULE,
    UNKNOWN_SHAPE,
    Unproven,
    Value,
    known,
    of_constant,
)
from dinfer.ir.graph import Dim, Graph, Layer, format_shape

Rule: TypeAlias = Callable[["Site"], Value | Sequence[Value]]
"""It gives a layer's first outputs, or raises Unproven."""

_MOST_INDICES = 1 << 17


class Blamed(Unproven):
    """Its text names the layer. It stands for every tensor that is computed from that layer's."""


Scope: TypeAlias = dict[str, Value | Blamed]


def table(rules: Mapping[str, Rule], prefix: str = "") -> dict[str, Rule]:
    """Each key lists the operators that have its rule."""
    return {prefix + op_type: rule for op_types, rule in rules.items() for op_type in op_types.split()}


@dataclass(frozen=True)
class Tracer:
    model: Graph
    rules: Mapping[str, Rule]
    trusts_shapes: bool
    """Whether the sizes that the graph states are certain."""

    def judge(self) -> RowIndependence:
        """Nothing makes a caller give one size to dimensions of one name, so that is assumed only at need."""
        if get_dialect(self.model.dialect).keeps_state(self.model):
            return RowIndependence("it keeps state")
        shapes = {name: self.model.tensors[name].shape or () for name in self.model.inputs}
        for name, shape in shapes.items():
            if not shape or isinstance(shape[0], int):
                stated = format_shape(self.model.tensors[name].shape)
                return RowIndependence(f"{name!r} is {stated}, with no free first dimension")
        free = [
            (name, axis)
            for name, shape in shapes.items()
            for axis, dim in enumerate(shape)
            if axis and not isinstance(dim, int)
        ]
        by_name = _groups(free, [shapes[name][axis] or axis for name, axis in free])
        by_axis = _groups(free, [axis for _, axis in free])
        for equal in dict.fromkeys(((), by_name, by_axis)):
            sizes = {place: unknown() for place in free}
            sizes.update({place: sizes[group[0]] for group in equal for place in group})
            inputs = [
                Value(
                    (BATCH, *(d if isinstance(d, int) else sizes[name, n] for n, d in enumerate(shape) if n))
                )
                for name, shape in ((name, shapes[name]) for name in self.model.inputs)
            ]
            if not (problem := self._problem(inputs)):
                return RowIndependence("", equal)
        return RowIndependence(problem)

    def _problem(self, inputs: Sequence[Value]) -> str:
        try:
            outputs = self.run(self.model, inputs, {})
        except Blamed as problem:
            return str(problem)
        for name, value in zip(self.model.outputs, outputs, strict=True):
            source = _describe(self.model.producers[name]) if name in self.model.producers else "the model"
            if value.flaw:
                return f"{source} {value.flaw}"
            # A width that only a request decides is left for the gateway, which counts each answer's rows.
            if value.axis != 0 or value.outer != 1 or (isinstance(value.width, int) and value.width != 1):
                return f"{source} does not give {name!r} one row for each row of the inputs"
        return ""

    def run(self, graph: Graph, inputs: Sequence[Value], outside: Scope) -> list[Value]:
        scope: Scope = {**outside, **{name: _constant(graph, name) for name in graph.constants}}
        scope.update(zip(graph.inputs, inputs, strict=True))
        for layer in graph.layers:
            results = self._results(Site(self, graph, layer, scope))
            for place, name in enumerate(layer.outputs):
                if isinstance(results, Blamed):
                    scope[name] = results
                elif place < len(results):
                    scope[name] = self._with_stated_sizes(graph, name, results[place])
                else:
                    scope[name] = Blamed(f"{_describe(layer)} is not known to keep rows apart in {name!r}")
        return [_checked(scope[name]) for name in graph.outputs]

    def _results(self, site: "Site") -> Sequence[Value] | Blamed:
        layer = site.layer
        operands = [site.scope[name] for name in layer.reads]
        if blamed := [operand for operand in operands if isinstance(operand, Blamed)]:
            return blamed[0]
        try:
            if layer.op_type not in self.rules:
                raise Unproven(NO_RULE)
            results = self.rules[layer.op_type](site)
            site.check_the_rest()
            return [results] if isinstance(results, Value) else results
        except Blamed as problem:
            failure = problem
        except Unproven as problem:
            failure = Blamed(f"{_describe(layer)} {problem}")
        except (ArithmeticError, LookupError, TypeError, ValueError):  # operands that do not fit the operator
            failure = Blamed(f"{_describe(layer)} {UNKNOWN_SHAPE}")
        shared = all(_checked(operand).is_shared for operand in operands)
        if shared and Trait.RANDOM not in get_dialect(self.model.dialect).traits(site.graph, layer):
            return [Value(None)] * len(layer.outputs)
        return failure

    def _with_stated_sizes(self, graph: Graph, name: str, value: Value) -> Value:
        stated = graph.tensors[name].shape if name and self.trusts_shapes and graph is self.model else None
        if stated is None:
            return value
        dims = [unknown() for _ in stated] if value.shape is None else value.shape
        if len(dims) != len(stated):
            return value
        shape = tuple(
            dim if isinstance(dim, int) and axis != value.axis and not isinstance(size, int) else size
            for axis, (dim, size) in enumerate(zip(stated, dims, strict=True))
        )
        return value if shape == value.shape else replace(value, shape=shape)


class Site:
    """A layer, as a rule sees it. An operand that the rule does not ask for must be alike for any batch."""

    def __init__(self, tracer: Tracer, graph: Graph, layer: Layer, scope: Scope) -> None:
        self.tracer, self.graph, self.layer, self.scope = tracer, graph, layer, scope
        self._unread = {place for place, name in enumerate(layer.inputs) if name}

    def has(self, place: int) -> bool:
        return any(self.layer.inputs[place : place + 1])

    def option(self, name: str, default: Any = 0) -> Any:
        return self.layer.attributes.get(name, default)

    def shape(self, place: int) -> tuple[Size, ...]:
        """It does not count as asking for the operand."""
        return _checked(self.scope[self.layer.inputs[place]]).dims

    def value(self, place: int) -> Value:
        """The rule answers for its flaw, if it has one."""
        self._unread.discard(place)
        return _checked(self.scope[self.layer.inputs[place]])

    def values(self, start: int = 0) -> list[Value]:
        return [self.value(place) for place in range(start, len(self.layer.inputs)) if self.has(place)]

    def data(self, place: int = 0) -> Value:
        return self.value(place).as_data()

    def sizes(self, place: int) -> list[Size]:
        """The elements of an operand that holds a shape or the like. The rule answers for those that vary."""
        value = self.value(place)
        if value.items is not None:
            return list(value.items.flat)
        if value.axis is not None:
            raise Unproven("takes a size from the values of a batch")
        lengths = known(value.dims)
        if lengths is None or len(lengths) > 1 or sum(lengths) > MOST_ITEMS:
            raise Unproven(UNKNOWN_SHAPE)
        return [unknown(Kind.WHOLE) for _ in range(lengths[0] if lengths else 1)]

    def integers(self, place: int) -> list[int]:
        """The elements of an operand that holds axes or the like."""
        if (numbers := known(self.sizes(place))) is None:
            raise Unproven("has axes or options that are not constant")
        return numbers

    def run(self, body: str, inputs: Sequence[Value]) -> list[Value]:
        return self.tracer.run(self.option(body), inputs, {n: self.scope[n] for n in self.layer.captures})

    def check_the_rest(self) -> None:
        for place in list(self._unread):
            if self.data(place).axis is not None:
                raise Unproven(ACROSS_ROWS)


def _groups(places: Sequence[tuple[str, int]], keys: Sequence[Dim]) -> EqualSizes:
    groups = (
        tuple(p for p, own in zip(places, keys, strict=True) if own == key) for key in dict.fromkeys(keys)
    )
    return tuple(group for group in groups if len(group) > 1)


def _checked(value: Value | Blamed) -> Value:
    if isinstance(value, Blamed):
        raise value
    return value


def _describe(layer: Layer) -> str:
    return f"layer {(layer.origins or [layer.name])[0]!r} ({layer.op_type})"


def _constant(graph: Graph, name: str) -> Value:
    info = graph.tensors[name]
    is_index = info.dtype in (np.int32, np.int64)
    small = math.prod(info.static_shape or ()) <= (_MOST_INDICES if is_index else MOST_ITEMS)
    if small and info.quantization is None and (array := plain_value(graph, name)) is not None:
        return of_constant(array)
    return Value(info.static_shape)
