"""Matrix products."""

from dinfer.compiler.lowering.onnx_to_tosa.node import Node, rule
from dinfer.compiler.lowering.tosa import Value, windows
from dinfer.compiler.lowering.tosa.arithmetic import cast, scaled, widened


@rule("MatMul")
def matmul(node: Node) -> Value:
    return windows.matmul(*node.inputs)


@rule("Gemm")
def gemm(node: Node) -> Value:
    """In single precision, since a product that is beyond half may be within it once it is scaled."""
    a, b = (
        widened(node.input(place)).transpose(*((1, 0) if node.get(flag) else (0, 1)))
        for place, flag in enumerate(("transA", "transB"))
    )
    product, beta = scaled(windows.matmul(a, b), node.get("alpha", 1)), node.get("beta", 1)
    total = product + scaled(widened(node.input(2)), beta) if node.has(2) and beta else product
    return cast(total, node.x.dtype)
