"""TFLite's strides, dilations and padding, as ONNX's attributes."""

from collections.abc import Sequence
from typing import Any

from dinfer.compiler.lowering.builder import Refusal
from dinfer.compiler.lowering.tflite_to_onnx.builder import OnnxBuilder
from dinfer.compiler.lowering.tflite_to_onnx.emitter import Size, Value, at_least
from dinfer.ir.dialects.tflite.windows import SAME


def image(b: OnnxBuilder, place: int, rank: int = 4) -> Value:
    """An operand as it is stored, with its channels first."""
    value = b.stored(place)
    if value.rank != rank:
        raise Refusal(f"{b.info(place).name!r} has {value.rank} axes, not {rank}")
    return value.channels_first()


def steps(b: OnnxBuilder, count: int) -> tuple[list[int], list[int]]:
    """The strides and the dilations of `count` spatial axes."""
    strides = [b.option(f"stride_{axis}") for axis in "dhw"[-count:]]
    dilations = [b.option(f"dilation_{axis}_factor", 1) for axis in "dhw"[-count:]]
    if min(*strides, *dilations) < 1:
        raise Refusal("a stride or a dilation is not positive")
    return strides, dilations


def spans_of(kernel: Sequence[int | None], dilations: Sequence[int]) -> list[int]:
    if not all(kernel):
        raise Refusal("the size of its window is zero, or is not known before it runs")
    return [((taps or 0) - 1) * gap + 1 for taps, gap in zip(kernel, dilations, strict=True)]


def same_padding(length: Size, span: int, stride: int) -> Size:
    """On both sides together. The end gets any odd one."""
    return at_least((length + (stride - 1)) // stride * stride + (span - stride) - length, 0)


def sliding(b: OnnxBuilder, data: Value, kernel: Sequence[int | None]) -> dict[str, Any]:
    """The attributes of a window over `data`, which has its channels first."""
    strides, dilations = steps(b, len(kernel))
    spans = spans_of(kernel, dilations)
    attributes: dict[str, Any] = {"kernel_shape": tuple(kernel), "strides": tuple(strides)}
    if max(dilations) > 1:
        attributes["dilations"] = tuple(dilations)
    axes = list(zip(data.dims[2:], spans, strides, strict=True))
    if b.option("padding") != SAME:
        if any(length is not None and length < span for length, span, _ in axes):
            raise Refusal("its window is larger than its input")
        return attributes
    if all(length is not None or 1 in (span, stride) for length, span, stride in axes):
        totals = [same_padding(length or 1, span, stride) for length, span, stride in axes]
        before = [total // 2 for total in totals]
        return attributes | {
            "pads": (*before, *(total - head for total, head in zip(totals, before, strict=True)))
        }
    # Engines disagree about these two cases of `auto_pad`.
    if max(dilations) > 1 or any(span < stride for _, span, stride in axes):
        raise Refusal("its SAME padding depends on a free size, and it is dilated or strides past its window")
    return attributes | {"auto_pad": "SAME_UPPER"}
