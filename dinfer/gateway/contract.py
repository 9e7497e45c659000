"""The tensors that a config.pbtxt promises to clients, and how each maps to one of the model's."""

from dataclasses import dataclass
from typing import NamedTuple

from dinfer.errors import BackendError
from dinfer.graph import Array, Shape, TensorInfo, format_shape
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
        return _filled(self.reshape, given, self.info.shape)

    def for_clients(self, output: Array) -> Array:
        if self.reshape is None or self.info.shape is None:
            return output
        if not TensorInfo(self.tensor, shape=self.reshape).admits(output.shape):
            raise BackendError(
                f"The output {self.info.name!r} has the shape {format_shape(output.shape)}; "
                f"its configuration expects {format_shape(self.reshape)}."
            )
        return output.reshape(_filled(self.info.shape, output.shape, self.reshape))


@dataclass(frozen=True)
class Contract:
    """Each side is by the names that clients see, in the order in which metadata lists them."""

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    platform: str
    backend: str

    def signature(self, own: Signature) -> Signature:
        sides = self.inputs, self.outputs
        return own.seen_as(*({spec.tensor: spec.info for spec in side.values()} for side in sides))

    def for_model(self, inputs: dict[str, Array]) -> dict[str, Array]:
        pairs = ((self.inputs[name], array) for name, array in inputs.items())
        return {spec.tensor: array.reshape(spec.model_shape(array.shape)) for spec, array in pairs}


def _filled(target: tuple[object, ...], shape: Shape, source: tuple[object, ...]) -> Shape:
    """`target` with the sizes that `shape` has where `source` is free."""
    free = (size for size, dim in zip(shape, source, strict=True) if not isinstance(dim, int))
    return tuple(dim if isinstance(dim, int) else next(free) for dim in target)
