"""How a filter or a pooling window moves over an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dinfer.compiler.network.arguments import Mismatch, dims, integers, require
from dinfer.ir.graph import Dim, TensorInfo

Pair: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int] | Sequence[Sequence[int]]
Pads: TypeAlias = tuple[tuple[int, ...], ...]
"""Before and after, for the height and then the width."""

NO_PADS: Pads = ((0, 0), (0, 0))


@dataclass(frozen=True)
class Window:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    pads: Pads | None
    """None for "same" padding whose amounts depend on a free dimension."""
    is_same: bool
    """Whether the padding is that of "same", however it was given."""


def read_window(image: TensorInfo, size: Any, stride: Pair, padding: Padding, dilation: Pair = 1) -> Window:
    lengths = dims(image, rank=4)[1:3]
    sizes, strides = _pair(size, "the window's size"), _pair(stride, "stride")
    dilations = _pair(dilation, "dilation")
    reaches = [(taps - 1) * gap + 1 for taps, gap in zip(sizes, dilations, strict=True)]
    amounts = list(map(_same_amounts, lengths, reaches, strides))
    same = tuple(filter(None, amounts)) if all(amounts) else None
    if isinstance(padding, str):
        require(padding in ("same", "valid"), f'padding is "same", "valid" or numbers, not {padding!r}')
        pads = same if padding == "same" else NO_PADS
    else:
        pads = _read_pads(padding)
    for length, reach, added in zip(lengths, reaches, pads or (), strict=False):
        if isinstance(length, int) and length + sum(added) < reach:
            raise Mismatch(
                f"a window that spans {reach} does not fit a padded length of {length + sum(added)}"
            )
    return Window(sizes, strides, dilations, pads, pads == same)


def _pair(value: Any, what: str, least: int = 1) -> tuple[int, ...]:
    found = integers(value, what, least)
    require(len(found) in (1, 2), f"{what} is one number or two, not {value!r}")
    return found if len(found) == 2 else found * 2


def _read_pads(padding: Any) -> Pads:
    axes = list(padding) if np.iterable(padding) else [padding] * 2
    require(len(axes) == 2, f"padding has one entry for the height and one for the width, not {padding!r}")
    return tuple(_pair(amounts, "padding", least=0) for amounts in axes)


def _same_amounts(length: Dim, reach: int, stride: int) -> tuple[int, ...] | None:
    if isinstance(length, int):
        total = max(reach - (length % stride or stride), 0)
    elif stride == 1 or reach == 1:
        total = reach - 1
    else:
        return None
    return total // 2, total - total // 2
