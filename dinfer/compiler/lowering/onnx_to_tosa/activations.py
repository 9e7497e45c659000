"""Activations."""

import math

from dinfer.compiler.lowering.onnx_to_tosa.node import Node, rule
from dinfer.compiler.lowering.tosa import Value, arithmetic
from dinfer.compiler.lowering.tosa.arithmetic import clamp, scaled

_SOFTMAX_ON_ONE_AXIS = 13


@rule("Relu")
def relu(node: Node) -> Value:
    return clamp(node.x, 0)


@rule("Clip")
def clip(node: Node) -> Value:
    x, limits = node.x, (node.optional(1), node.optional(2))
    if all(limit is None or limit.is_constant for limit in limits):
        defaults = node.get("min", -math.inf), node.get("max", math.inf)
        pairs = zip(limits, defaults, strict=True)
        return clamp(x, *(node.builder.array(limit).item() if limit else default for limit, default in pairs))
    for op_type, limit in zip(("MAXIMUM", "MINIMUM"), limits, strict=True):
        x = x.apply(op_type, limit.reshape()) if limit else x
    return x


@rule("LeakyRelu")
def leaky_relu(node: Node) -> Value:
    return arithmetic.leaky_relu(node.x, node.get("alpha", 0.01))


@rule("PRelu")
def prelu(node: Node) -> Value:
    return arithmetic.prelu(*node.inputs)


@rule("Elu")
def elu(node: Node) -> Value:
    return arithmetic.elu(node.x, node.get("alpha", 1))


@rule("Selu")
def selu(node: Node) -> Value:
    return scaled(
        arithmetic.elu(node.x, node.get("alpha", 1.6732632423543772)), node.get("gamma", 1.0507009873554805)
    )


@rule("HardSigmoid")
def hard_sigmoid(node: Node) -> Value:
    return clamp(node.x * node.get("alpha", 0.2) + node.get("beta", 0.5), 0, 1)


@rule("HardSwish")
def hard_swish(node: Node) -> Value:
    return arithmetic.hard_swish(node.x)


@rule("Gelu")
def gelu(node: Node) -> Value:
    return arithmetic.gelu(node.x, node.get("approximate") == "tanh")


@rule("Softplus")
def softplus(node: Node) -> Value:
    return clamp(node.x, 0) + (1 + (-node.x.apply("ABS")).apply("EXP")).apply("LOG")


@rule("Softmax", "LogSoftmax")
def softmax(node: Node) -> Value:
    x, normalize = node.x, arithmetic.softmax if node.op_type == "Softmax" else arithmetic.log_softmax
    if node.opset < _SOFTMAX_ON_ONE_AXIS:
        return normalize(x, range(x.axis(node.get("axis", 1)), x.rank))
    return normalize(x, [node.get("axis", -1)])
