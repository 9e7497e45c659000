"""Graphs to and from their messages."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from dinfer.ir.graph import Graph, Layer, Quantization, State, TensorInfo, Weight
from dinfer.runtime.wire.arrays import dtype_name, from_buffer, parse_dtype, to_buffer
from dinfer.runtime.wire.generated import graph_pb2 as pb
from dinfer.runtime.wire.rpc import CHUNK_BYTES


class GraphEncoder:
    """Small weights go inside the message. Large ones go by digest, or not at all if `digests` is false."""

    def __init__(self, digests: bool) -> None:
        self._digests = digests
        self.weights: dict[str, Weight] = {}
        """The large weights that were named, by digest."""

    def graph(self, graph: Graph) -> pb.Graph:
        return pb.Graph(
            dialect=graph.dialect,
            name=graph.name,
            inputs=graph.inputs,
            outputs=graph.outputs,
            layers=[self._layer(layer) for layer in graph.layers],
            tensors=[self._tensor(info) for info in graph.tensors.values()],
            constants=[pb.Constant(name=n, weight=self._weight(w)) for n, w in graph.constants.items()],
            state=[self._state(state) for state in graph.state],
            details=self._map(graph.details),
        )

    def _state(self, state: State) -> pb.State:
        shape = None if state.initial_shape is None else self._value(state.initial_shape)
        initial = self._weight(state.initial)
        return pb.State(before=state.before, after=state.after, initial=initial, initial_shape=shape)

    def _layer(self, layer: Layer) -> pb.Layer:
        return pb.Layer(
            name=layer.name,
            op=layer.op,
            inputs=layer.inputs,
            outputs=layer.outputs,
            attributes=self._map(layer.attributes),
            captures=layer.captures,
            details=self._map(layer.details),
        )

    def _tensor(self, info: TensorInfo) -> pb.TensorInfo:
        q = info.quantization
        return pb.TensorInfo(
            name=info.name,
            dtype="" if info.dtype is None else dtype_name(info.dtype),
            shape=self._value(info.shape),
            quantization=None
            if q is None
            else pb.Quantization(scales=q.scales, zero_points=q.zero_points, axis=q.axis),
            details=self._map(info.details),
        )

    def _weight(self, weight: Weight) -> pb.Weight:
        if weight.is_small:
            return pb.Weight(length=weight.length, data=bytes(weight.view()))
        if not self._digests:
            return pb.Weight(length=weight.length)
        self.weights[weight.digest] = weight
        return pb.Weight(length=weight.length, digest=weight.digest)

    def _map(self, values: Mapping[str, Any]) -> dict[str, pb.Value]:
        return {key: self._value(value) for key, value in values.items()}

    def _value(self, value: Any) -> pb.Value:
        match value:
            case None:
                return pb.Value()
            case bool():
                return pb.Value(boolean=value)
            case int():
                return pb.Value(integer=value)
            case float():
                return pb.Value(real=value)
            case str():
                return pb.Value(text=value)
            case bytes():
                return pb.Value(data=value)
            case tuple() if all(type(item) is int for item in value):
                return pb.Value(integers=pb.Value.Integers(items=value))
            case tuple():
                return pb.Value(list=pb.Value.List(items=[self._value(item) for item in value]))
            case Mapping():
                return pb.Value(map=pb.Value.Map(items=self._map(value)))
            case np.ndarray():
                data = bytes(to_buffer(value))
                return pb.Value(tensor=pb.Tensor(dtype=dtype_name(value.dtype), shape=value.shape, data=data))
            case Graph():
                return pb.Value(graph=self.graph(value))
        raise TypeError(f"a graph holds only plain data, not {type(value).__name__}")


class GraphDecoder:
    def __init__(self, find_weight: Callable[[str, int], Weight] | None = None) -> None:
        """`find_weight` is given a digest and a length."""
        self._find_weight = find_weight

    def graph(self, proto: pb.Graph) -> Graph:
        return Graph(
            dialect=proto.dialect,
            name=proto.name,
            inputs=tuple(proto.inputs),
            outputs=tuple(proto.outputs),
            layers=tuple(map(self._layer, proto.layers)),
            tensors={info.name: self._tensor(info) for info in proto.tensors},
            constants={constant.name: self._weight(constant.weight) for constant in proto.constants},
            state=tuple(
                State(s.before, s.after, self._weight(s.initial), self._value(s.initial_shape))
                for s in proto.state
            ),
            details=self._map(proto.details),
        )

    def _layer(self, proto: pb.Layer) -> Layer:
        return Layer(
            proto.name,
            proto.op,
            tuple(proto.inputs),
            tuple(proto.outputs),
            self._map(proto.attributes),
            tuple(proto.captures),
            self._map(proto.details),
        )

    def _tensor(self, proto: pb.TensorInfo) -> TensorInfo:
        quantization = None
        if proto.HasField("quantization"):
            q = proto.quantization
            quantization = Quantization(
                tuple(q.scales), tuple(q.zero_points), q.axis if q.HasField("axis") else None
            )
        dtype = parse_dtype(proto.dtype) if proto.dtype else None
        return TensorInfo(proto.name, dtype, self._value(proto.shape), quantization, self._map(proto.details))

    def _weight(self, proto: pb.Weight) -> Weight:
        if proto.HasField("data"):
            return Weight.of(proto.data)
        if proto.digest and self._find_weight:
            return self._find_weight(proto.digest, proto.length)
        return Weight(None, 0, proto.length)

    def _map(self, values: Mapping[str, pb.Value]) -> dict[str, Any]:
        return {key: self._value(values[key]) for key in sorted(values)}

    def _value(self, proto: pb.Value) -> Any:
        match kind := proto.WhichOneof("kind"):
            case None:
                return None
            case "integers":
                return tuple(proto.integers.items)
            case "list":
                return tuple(map(self._value, proto.list.items))
            case "map":
                return self._map(proto.map.items)
            case "tensor":
                return from_buffer(
                    proto.tensor.data, parse_dtype(proto.tensor.dtype), tuple(proto.tensor.shape)
                )
            case "graph":
                return self.graph(proto.graph)
        return getattr(proto, kind)


def chunks_of(weight: Weight) -> Iterator[bytes]:
    for piece in weight.pieces():
        for start in range(0, len(piece), CHUNK_BYTES):
            yield bytes(piece[start : start + CHUNK_BYTES])
