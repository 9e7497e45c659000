"""The shape that the brackets in a text give its values."""

import itertools
import operator
import re

import numpy as np

from dinfer.ir.graph import Shape, TensorInfo, format_shape
from dinfer.ir.tensorfiles.shapes import counted, describe
from dinfer.ir.tensorfiles.text_doubts import SAMPLE_BYTES, VALUE, line_at
from dinfer.ir.tensorfiles.values import BadFile

_TO_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_OTHER_BYTES = bytes(set(range(256)).difference(b"[]{}"))
_ROW = re.compile(rb"[\[{]([^\[\]{}]*)[\]}]")
_MAX_RANK = 32


def bracketed_shape(text: bytes, count: int) -> Shape | None:
    """None if the brackets, if there are any, do not divide `count` values evenly."""
    steps = np.frombuffer(text.translate(_TO_STEPS, _OTHER_BYTES), np.int8)
    depths = np.cumsum(steps, dtype=np.int32)
    if not steps.size:
        return None
    if depths[-1] or depths.min() < 0:
        raise BadFile("has brackets that do not pair up, as if a part of it were missing")
    if depths.max() > _MAX_RANK:
        raise BadFile(f"has brackets nested more than {_MAX_RANK} deep")
    groups = [*np.bincount(depths[steps > 0])[1:].tolist(), count]
    if any(inner % outer for outer, inner in itertools.pairwise(groups)):
        return None
    sizes = tuple(inner // outer for outer, inner in itertools.pairwise(groups))
    return sizes if groups[0] == 1 else (groups[0], *sizes)


def check_brackets(text: bytes, stated: Shape | None, shape: Shape, info: TensorInfo) -> None:
    """Axes may be joined or split. Rows that cut across the tensor's would scramble it."""
    if len(_strides(shape)) < 2:
        return
    width = None
    for row in _ROW.finditer(text, 0, SAMPLE_BYTES):
        found = len(VALUE.findall(row[1]))
        if width not in (None, found):
            problem = f"these brackets hold {counted(found, 'value')}, where the first hold {width:,}"
            raise BadFile(problem, line_at(text, row.start()))
        width = found
    if stated and not (_strides(stated) <= _strides(shape) or _strides(stated) >= _strides(shape)):
        raise BadFile(f"has brackets for {format_shape(stated)}; expected {describe(info)}, or a flat list")


def _strides(shape: Shape) -> set[int]:
    return set(itertools.accumulate(reversed(shape), operator.mul)) - {1}
