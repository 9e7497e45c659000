"""The tensors that a config.pbtxt promises to clients, and how each maps to one of the model's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dinfer.ir.graph import Dim, Shape, TensorInfo
from dinfer.runtime.signature import Signature

Sizes = tuple[int | None, ...]
"""A shape with the batch's dimension, if there is one. A free size is None."""


class TensorSpec(NamedTuple):
    info: TensorInfo
    """As clients see it."""
    tensor: str
    """The model's own name for it."""
    reshape: Sizes | None = None
    """The model's shape, if it differs. Both have the same free sizes, in the same order."""

    def model_shape(self, given: Shape) -> Shape:
        """For an input that has been checked against `info`."""
        if self.reshape is None or self.info.shape is None:
            return given
        return _with_free_sizes(self.reshape, given, self.info.shape)

    def client_shape(self, own: Shape) -> Shape:
        if self.reshape is None or self.info.shape is None or len(own) != len(self.reshape):
            return own
        return _with_free_sizes(self.info.shape, own, self.reshape)


def _with_free_sizes(target: Sequence[Dim], shape: Shape, source: Sequence[Dim]) -> Shape:
    free = (size for size, dim in zip(shape, source, strict=True) if not isinstance(dim, int))
    return tuple(dim if isinstance(dim, int) else next(free) for dim in target)


@dataclass(frozen=True)
class Contract:
    """Each side is by the names that clients see, in the order in which metadata lists them."""

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    platform: str
    backend: str
    config: bytes = b""
    """A ModelConfig, with what the repository has said that is nowhere else in the offer."""

    def signature(self, own: Signature) -> Signature:
        sides = self.inputs, self.outputs
        return own.seen_as(*({spec.tensor: spec.info for spec in side.values()} for side in sides))
