"""What both kinds of picture show in the same way."""

from dinfer.graph import TensorInfo, format_shape
from dinfer.planner import Plan

# Okabe and Ito's colours, which stay apart for people who are colour-blind.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b3a800", "#888888")
_HEAD, _TAIL = 36, 23  # the characters that are kept of a long name


def backend_colours(plan: Plan) -> dict[str, str]:
    backends = dict.fromkeys(partition.backend for partition in plan.partitions)
    return {backend: _COLOURS[index % len(_COLOURS)] for index, backend in enumerate(backends)}


def visible(text: str) -> str:
    """Control characters, and those that reorder or hide text, become escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shortened(name: str) -> str:
    """Exported names can run to hundreds of characters, and differ near either end."""
    return name if len(name) <= _HEAD + 1 + _TAIL else f"{name[:_HEAD]}…{name[-_TAIL:]}"


def format_type(info: TensorInfo) -> str:
    dtype = "" if info.dtype is None else "string " if info.dtype.hasobject else f"{info.dtype.name} "
    return dtype + format_shape(info.shape)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} GiB"
