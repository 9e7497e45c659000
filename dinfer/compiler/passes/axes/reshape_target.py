"""From a known shape to the operand of a reshape."""

from dinfer.ir.dialects.patterns import KnownShape
from dinfer.ir.graph import Shape


def reshape_target(shape: KnownShape | None) -> Shape | None:
    """A reshape can work out one size, and only from others that are not zero."""
    if shape is None or shape.count(None) > 1 or 0 in shape:
        return None
    return tuple(-1 if size is None else size for size in shape)
