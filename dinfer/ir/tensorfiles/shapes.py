"""The shape that a file's values take."""

import math
from collections.abc import Sequence

from dinfer.ir.graph import Dim, Shape, TensorInfo, format_shape
from dinfer.ir.tensorfiles.values import BadFile


def describe(info: TensorInfo) -> str:
    return f"{info.name!r} {format_shape(info.shape)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shape_for_count(count: int, info: TensorInfo, typical: Shape | None = None) -> Shape:
    """For values in a row. Free dimensions come from the count, if it leaves them no choice."""
    if typical is not None and math.prod(typical) == count and info.admits(typical):
        return typical
    has = f"has {counted(count, 'value')}, but {describe(info)}"
    if info.shape is None:
        raise BadFile(f"{has} has no fixed rank; give its shape with -s")
    fixed = math.prod(dim for dim in info.shape if isinstance(dim, int))
    free = [dim for dim in info.shape if not isinstance(dim, int)]
    if not free or not fixed:
        if count != fixed:
            raise BadFile(f"{has} takes {fixed:,}")
        return _filled(info.shape, 1)
    if not count:
        raise BadFile(f"has no values; if {describe(info)} is to be empty, give its shape with -s")
    if count % fixed:
        raise BadFile(f"{has} takes a multiple of {fixed:,}")
    if len(free) > 1 and count != fixed:
        raise BadFile(f"{has} can hold them in several ways; give its shape with -s")
    return _filled(info.shape, count // fixed)


def shape_for_array(shape: Shape, info: TensorInfo, typical: Shape | None = None) -> Shape:
    """For a file with a shape of its own. Dimensions of 1 may come and go, and a flat array is folded.

    Nothing else is reshaped, since that would scramble an image in the other layout.
    """
    if info.admits(shape):
        return shape
    assert info.shape is not None
    if info.admits(batched := (1,) * (len(info.shape) - len(shape)) + shape):
        return batched
    solid = [size for size in shape if size != 1]
    wanted = shape_for_count(math.prod(shape), info, typical)
    if len(solid) > 1 and solid != [size for size in wanted if size != 1]:
        raise BadFile(f"has the shape {format_shape(shape)}; expected {describe(info)}, or a flat array")
    return wanted


def _filled(shape: Sequence[Dim], size: int) -> Shape:
    return tuple(dim if isinstance(dim, int) else size for dim in shape)
