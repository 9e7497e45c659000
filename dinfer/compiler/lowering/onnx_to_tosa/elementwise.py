"""Arithmetic, comparisons and logic."""

import functools

from dinfer.compiler.lowering.onnx_to_tosa.node import Node, rule
from dinfer.compiler.lowering.tosa import FLOAT32, INT32, Value, arithmetic
from dinfer.compiler.lowering.tosa.arithmetic import cast, compare, select

_UNARY = {
    **{op: op.upper() for op in "Abs Ceil Cos Erf Exp Floor Log Reciprocal Sigmoid Sin Tanh".split()},
    "Not": "LOGICAL_NOT",
}
_FOLDS = {
    "Add": "ADD",
    "And": "LOGICAL_AND",
    "Max": "MAXIMUM",
    "Min": "MINIMUM",
    "Mul": "MUL",
    "Or": "LOGICAL_OR",
    "Sub": "SUB",
    "Sum": "ADD",
    "Xor": "LOGICAL_XOR",
}
_RELATIONS = {"Equal": "==", "Greater": ">", "GreaterOrEqual": ">=", "Less": "<", "LessOrEqual": "<="}


@rule(*_UNARY)
def unary(node: Node) -> Value:
    return node.x.apply(_UNARY[node.op_type])


@rule("Neg")
def negative(node: Node) -> Value:
    """The lowest of a narrow integer wraps round, where TOSA's NEGATE would saturate it."""
    x = node.x
    return -x if x.is_float else cast(-cast(x, INT32), x.dtype)


@rule(*_FOLDS)
def fold(node: Node) -> Value:
    return functools.reduce(lambda x, y: x.apply(_FOLDS[node.op_type], y), node.inputs)


@rule("Mean")
def mean(node: Node) -> Value:
    first, *others = map(arithmetic.widened, node.inputs)
    return cast(sum(others, first) / (1 + len(others)), node.x.dtype)


@rule("Div")
def divide(node: Node) -> Value:
    x, y = node.inputs
    return x.apply("INTDIV", y) if x.dtype == INT32 else arithmetic.divide(x, y)


@rule("Pow")
def power(node: Node) -> Value:
    x = node.x
    if node.layer.inputs[1] in node.builder.source.constants:  # it may be int64
        exponents = node.constant(1, "exponent")
        return arithmetic.power(x, node.builder.computed(FLOAT32, exponents.shape, lambda: exponents))
    return arithmetic.power(x, node.numeric(1))


@rule("Sqrt")
def sqrt(node: Node) -> Value:
    return arithmetic.sqrt(node.x)


@rule(*_RELATIONS)
def comparison(node: Node) -> Value:
    return compare(_RELATIONS[node.op_type], *node.inputs)


@rule("Where")
def where(node: Node) -> Value:
    return select(*node.inputs)
