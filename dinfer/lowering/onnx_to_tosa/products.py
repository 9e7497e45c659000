"""Matrix products."""

from dinfer.lowering.onnx_to_tosa.node import Node, rule
from dinfer.lowering.tosa import Value, windows
from dinfer.lowering.tosa.arithmetic import scaled


@rule("MatMul")
def matmul(node: Node) -> Value:
    return windows.matmul(*node.inputs)


@rule("Gemm")
def gemm(node: Node) -> Value:
    a, b = (
        node.input(place).transpose(*((1, 0) if node.get(flag) else (0, 1)))
        for place, flag in enumerate(("transA", "transB"))
    )
    product, beta = scaled(windows.matmul(a, b), node.get("alpha", 1)), node.get("beta", 1)
    return product + scaled(node.input(2), beta) if node.has(2) and beta else product
