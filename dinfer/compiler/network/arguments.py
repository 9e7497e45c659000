"""Reads what a caller gives to a network's methods."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dinfer.ir.graph import STRING, Array, Dim, Quantization, TensorInfo, format_shape
from dinfer.ir.graph.strings import map_to_bytes

Operand: TypeAlias = TensorInfo | ArrayLike
"""One of the network's tensors, or plain values that become a constant."""
QuantizationLike: TypeAlias = (
    Quantization | tuple[float, int] | tuple[Sequence[float] | Array, int | Sequence[int] | Array, int]
)


class Mismatch(Exception):
    """Why a call cannot be carried out. The network reports it as an error that names the call."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Mismatch(reason)


def describe(info: TensorInfo) -> str:
    kind = "string" if info.dtype == STRING else info.dtype or "not a tensor"
    return f"{info.name!r} ({kind} {format_shape(info.shape)})"


def dims(info: TensorInfo, rank: int | None = None) -> tuple[Dim, ...]:
    if info.shape is None:
        raise Mismatch(f"{info.name!r} is not a tensor")
    require(rank in (None, len(info.shape)), f"{info.name!r} must have {rank} dimensions")
    return info.shape


def integers(value: Any, what: str, least: int | None = None) -> tuple[int, ...]:
    """One whole number, or a sequence of them."""
    try:
        found = tuple(map(operator.index, value if np.iterable(value) else [value]))
    except TypeError:
        raise Mismatch(f"{what} takes whole numbers, not {value!r}") from None
    require(least is None or min(found, default=least) >= least, f"{what} must be {least} or more: {value!r}")
    return found


def read_axes(value: int | Sequence[int], info: TensorInfo) -> tuple[int, ...]:
    """Counted from the front."""
    rank, given = len(dims(info)), integers(value, "an axis")
    for axis in given:
        require(-rank <= axis < rank, f"{info.name!r} has no axis {axis}")
    axes = tuple(axis % rank for axis in given)
    require(len(set(axes)) == len(axes), f"an axis is named twice in {list(given)}")
    return axes


def read_axis(value: int, info: TensorInfo) -> int:
    require(not np.iterable(value), f"it takes one axis, not {value!r}")
    return read_axes(value, info)[0]


def read_shape(shape: Sequence[Dim]) -> tuple[Dim, ...]:
    require(np.iterable(shape) and not isinstance(shape, str), f"a shape is a sequence, not {shape!r}")
    what = "a dimension that is not free (None, or a name)"
    return tuple(
        dim or None if dim is None or isinstance(dim, str) else integers([dim], what, least=0)[0]
        for dim in shape
    )


def merge_shapes(inferred: tuple[Dim, ...], stated: tuple[Dim, ...] | None) -> tuple[Dim, ...]:
    """What is stated may add to what is inferred, but not contradict it."""
    if stated is None:
        return inferred
    pairs = list(zip(inferred, stated, strict=False))
    require(
        len(inferred) == len(stated)
        and all(one == other for one, other in pairs if isinstance(one, int) and isinstance(other, int)),
        f"its result has the shape {format_shape(inferred)}, not {format_shape(stated)}",
    )
    return tuple(one if isinstance(one, int) or other is None else other for one, other in pairs)


def read_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        found = STRING if isinstance(dtype, str) and dtype == "string" else np.dtype(dtype)
    except TypeError:
        raise Mismatch(f"{dtype!r} is not a type") from None
    if found.kind in "OSUT":
        return STRING
    is_number = found.kind in "biufc" and found.char not in "gG" and found.type.__module__ == "numpy"
    require(is_number, f"a network's tensors cannot be {found}")
    return np.dtype(found.name)  # in this machine's byte order


def read_values(value: ArrayLike, dtype: DTypeLike | None, whole: DTypeLike) -> Array:
    """With no `dtype`, arrays keep theirs, Python's floats are float32 and its integers are `whole`."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise Mismatch("its values are not shaped like an array") from None
    if array.dtype == np.bool_:  # any byte but 0 is true, while engines count on 0 and 1
        array = np.asarray(array.view(np.uint8) != 0)
    if dtype is None:
        natural = {"f": np.float32, "i": whole, "c": np.complex64}.get(array.dtype.kind, array.dtype)
        dtype = array.dtype if hasattr(value, "dtype") else natural
    wanted = read_dtype(dtype)
    if wanted == STRING:
        texts = np.asarray(value, STRING)
        for item in texts.flat:
            require(isinstance(item, str | bytes), f"a constant cannot hold this {type(item).__name__}")
        return map_to_bytes(texts)
    kinds = {"f": "biuf", "c": "biufc"}.get(wanted.kind, "biu")
    require(array.dtype.kind in kinds or not array.size, f"{array.dtype} values cannot be {wanted}")
    converted = array.astype(wanted)
    require(wanted.kind not in "iu" or np.array_equal(converted, array), f"a value does not fit {wanted}")
    return converted


def read_quantization(given: QuantizationLike | None) -> Quantization | None:
    """Scales are rounded to float32, as files hold them."""
    if given is None:
        return None
    try:
        fields: Any = (
            (given.scales, given.zero_points, given.axis) if isinstance(given, Quantization) else given
        )
        scale, zero, axis = fields if len(fields) == 3 else (*fields, None)
        scales = np.array(scale, np.float32, ndmin=1)
        zeros = np.broadcast_to(integers(zero, "a zero point"), scales.shape)
        axis = None if axis is None else operator.index(axis)
    except (TypeError, ValueError):
        raise Mismatch(
            f"a quantization is (scale, zero_point) or (scales, zero_points, axis), not {given!r}"
        ) from None
    require(scales.ndim == 1 and scales.size, "its scales must be one number, or a list of them")
    require(np.all(np.isfinite(scales) & (scales > 0)), "a scale must be a positive number")
    require(scales.size == 1 or axis is not None, "several scales need an axis")
    require(axis is None or axis >= 0, "the axis of a quantization is counted from the front")
    return Quantization(tuple(scales.tolist()), tuple(zeros.tolist()), axis if scales.size > 1 else None)


def check_quantization(info: TensorInfo) -> None:
    if (quantization := info.quantization) is None:
        return
    if info.dtype is None or info.dtype.kind not in "iu":
        raise Mismatch(f"only integers can be quantized, not {info.dtype}")
    limits, zeros, axis = np.iinfo(info.dtype), quantization.zero_points, quantization.axis
    require(limits.min <= min(zeros) <= max(zeros) <= limits.max, f"a zero point does not fit {info.dtype}")
    require(
        axis is None or dims(info)[axis : axis + 1] == (len(zeros),),
        f"{len(zeros)} scales do not fit axis {axis} of the shape {format_shape(info.shape)}",
    )
