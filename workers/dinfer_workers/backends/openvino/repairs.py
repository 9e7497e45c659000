"""Changes to OpenVINO's model that keep its faulty rewrites from applying. None changes a value."""

from typing import Any

from dinfer_workers.backends.openvino.library import ov

_ops = ov.opset13
_RESHAPES = {"Reshape", "Squeeze", "Transpose", "Unsqueeze"}
# OpenVINO drops each of these where it changes nothing.
_MAY_VANISH = set(
    "Broadcast Concat Convert ConvertLike Gather Identity Pad Slice Split StridedSlice "
    "Tile VariadicSplit".split()
)
_ARITHMETIC = {"Add", "Divide", "Multiply", "Subtract"}


def repair(model: Any) -> None:
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        if kind in ("If", "Loop", "TensorIterator"):
            for body in (
                [node.get_then_body(), node.get_else_body()] if kind == "If" else [node.get_function()]
            ):
                repair(body)
        elif kind == "FakeQuantize" and node.get_attributes()["levels"] > 256:
            _spell_out(node)
        elif kind == "FakeQuantize" and node.input_value(0).get_node().get_type_name() == "Concat":
            _separate(node)  # or it quantizes the Concat's inputs instead, and a convolution goes wrong
        elif kind == "Convolution" and _passes_for_a_matrix_product(node):
            _separate(node, 1)  # or with 8-bit weights it becomes one, and loses its strides and padding
        elif kind.startswith("Reduce") and _follows_a_reshape(node):
            _separate(
                node
            )  # or it reduces first, and miscounts the axes where the reshape moves one of size 1


def _separate(node: Any, place: int = 0) -> None:
    """Puts max(x, x) before one of the node's operands, which no rewrite looks through."""
    source = node.input_value(place)
    maximum = _ops.logical_or if source.get_element_type() == ov.Type.boolean else _ops.maximum
    node.input(place).replace_source_output(maximum(source, source).output(0))


def _follows_a_reshape(node: Any) -> bool:
    """Only one that nothing else reads is moved, so the patterns of normalizations stay whole."""
    source = node.input_value(0)
    while len(source.get_target_inputs()) == 1:
        producer = source.get_node()
        kind = producer.get_type_name()
        if kind in _RESHAPES:
            return True
        operands = producer.input_values()
        if kind in _ARITHMETIC:
            operands = [x for x in operands if x.get_node().get_type_name() != "Constant"]
        if not (kind in _MAY_VANISH or (kind in _ARITHMETIC and len(operands) == 1)):
            return False
        source = operands[0]
    return False


def _passes_for_a_matrix_product(node: Any) -> bool:
    """A convolution with channels last and a window of one element, which yet strides or pads."""
    source, weights = node.input_values()
    if source.get_node().get_type_name() not in _RESHAPES:
        return False
    options, window = node.get_attributes(), list(weights.get_partial_shape())[2:]
    follows_a_pad = source.get_node().input_value(0).get_node().get_type_name() == "Pad"
    is_padded = follows_a_pad or any((*options["pads_begin"], *options["pads_end"]))
    is_pointwise = all(size.is_static and size.get_length() == 1 for size in window)
    return is_pointwise and (is_padded or set(options["strides"]) != {1})


def _spell_out(node: Any) -> None:
    """OpenVINO drops a quantization to 16 bits, and with it the rounding and the saturation."""
    values, low, high, lowest, highest = node.input_values()
    last = _ops.constant(node.get_attributes()["levels"] - 1, values.get_element_type())

    def grid(start: Any, end: Any) -> tuple[Any, Any]:
        """The step, and the first level in steps from zero, which is a whole number."""
        step = _ops.divide(_ops.subtract(end, start), last)
        return step, _ops.round(_ops.divide(start, step), "half_to_even")

    (step, first), (result_step, result_first) = grid(low, high), grid(lowest, highest)
    steps = _ops.round(_ops.divide(values, step), "half_to_even")
    steps = _ops.minimum(_ops.maximum(steps, first), _ops.add(first, last))
    result = _ops.multiply(_ops.add(steps, _ops.subtract(result_first, first)), result_step)
    node.output(0).replace(result.output(0))
