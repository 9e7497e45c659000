"""Makes a model's inputs from the files that a user names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dinfer.errors import UsageError, listing
from dinfer.ir.graph import Array, Normalization, Shape, TensorInfo, format_shape
from dinfer.ir.tensorfiles import ReadOptions, read_input_sets, zero_inputs
from dinfer.tools.tensors.selection import pick_tensors


@dataclass(frozen=True)
class InputFiles:
    paths: Sequence[str] = ()
    names: Sequence[str] = ()
    """The inputs that the files are for, if not in the model's order."""
    shapes: Sequence[Shape] = ()
    """One for each input, in that order."""
    quantize: bool = False
    normalization: Normalization | None = None

    def read(
        self,
        inputs: Sequence[TensorInfo],
        typical: Mapping[str, Sequence[int]] | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> list[dict[str, Array]]:
        """One or more sets of arrays, by the inputs' own names. With no files, one set of zeros.

        `typical` has shapes for the inputs of free size, and `aliases` are a graph's other names for inputs.
        """
        aliases = aliases or {}
        shapes = {aliases.get(name, name): tuple(shape) for name, shape in (typical or {}).items()}
        ordered = self._ordered_and_shaped(inputs, aliases)
        if self.paths:
            options = ReadOptions(self.quantize, self.normalization)
            return read_input_sets(
                self.paths, ordered, options, shapes, aliases, order_is_given=bool(self.names)
            )
        if self.normalization is not None:
            raise UsageError("--scale, --mean and --std apply to images, and -d gives none.")
        return [zero_inputs(ordered, shapes)]

    def _ordered_and_shaped(
        self, inputs: Sequence[TensorInfo], aliases: Mapping[str, str]
    ) -> list[TensorInfo]:
        ordered = pick_tensors("input", inputs, self.names, aliases)
        if missing := [info.name for info in inputs if info not in ordered and not info.optional]:
            raise UsageError(f"-i must name every input, but lacks {listing(missing)}.")
        if not self.shapes:
            return ordered
        if len(self.shapes) != len(ordered) and not self.names:
            ordered = [info for info in ordered if not info.optional]
        if len(self.shapes) != len(ordered):
            raise UsageError(
                f"-s needs one shape for each input ({listing(info.name for info in ordered)}), "
                f"with colons between them, but has {len(self.shapes)}."
            )
        for info, shape in zip(ordered, self.shapes, strict=True):
            if not info.admits(shape):
                raise UsageError(
                    f"-s gives {format_shape(shape)} for {info.name!r}, which is {format_shape(info.shape)}."
                )
        return [replace(info, shape=shape) for info, shape in zip(ordered, self.shapes, strict=True)]
