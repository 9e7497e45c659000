"""Layers that run other subgraphs of the file."""

from collections.abc import Sequence
from functools import partial

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Value
from dinfer.compiler.lowering.tflite_to_onnx.table import LOWERING, rule


@rule("STABLEHLO_COMPOSITE")
def composite(b: OnnxBuilder) -> list[Value]:
    return LOWERING.inline(b, b.option("decomposition_subgraph_index"), list(map(b.stored, b.places)))


@rule("IF")
def branch(b: OnnxBuilder) -> list[Value]:
    condition, *operands = map(b.stored, b.places)
    then, otherwise = (
        b.body([], partial(LOWERING.inline, b, b.option(f"{name}_subgraph_index"), operands))
        for name in ("then", "else")
    )
    results = [
        _either(b, b.value(then.tensors[first]), b.value(otherwise.tensors[second]))
        for first, second in zip(then.outputs, otherwise.outputs, strict=True)
    ]
    b.with_bodies("If", [condition], results, then_branch=then, else_branch=otherwise)
    return results


def _either(b: OnnxBuilder, first: Value, second: Value) -> Value:
    if (first.dtype, first.rank) != (second.dtype, second.rank):
        raise Refusal("its branches give results of different types or ranks")
    pairs = zip(first.dims, second.dims, strict=True)
    return b.placeholder(first.dtype, [size if size == other else None for size, other in pairs])


@rule("WHILE")
def loop(b: OnnxBuilder) -> list[Value]:
    """ONNX's Loop takes its condition from the body, so that is lowered twice: before, and at the end."""
    starts = list(map(b.stored, b.places))

    def goes_on(values: Sequence[Value]) -> Value:
        (condition,) = LOWERING.inline(b, b.option("cond_subgraph_index"), values)
        return condition.reshape([])

    def of_any_size() -> list[Value]:
        return [b.placeholder(start.dtype, [None] * start.rank) for start in starts]

    def turn() -> list[Value]:
        following = LOWERING.inline(b, b.option("body_subgraph_index"), carried)
        if [(x.dtype, x.rank) for x in following] != [(x.dtype, x.rank) for x in starts]:
            raise Refusal("its body changes the type or the rank of a value")
        return [goes_on(following), *following]

    carried, results = of_any_size(), of_any_size()
    body = b.body([b.placeholder("int64", ()), b.placeholder("bool", ()), *carried], turn)
    b.with_bodies("Loop", [None, goes_on(starts), *starts], results, body=body)
    return results
