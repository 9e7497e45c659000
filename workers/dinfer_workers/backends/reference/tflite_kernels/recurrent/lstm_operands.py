"""Where each of an LSTM's many operands stands."""

import math
from dataclasses import dataclass

from dinfer_workers.backends.reference.kernel import Site, require


@dataclass(frozen=True, slots=True)
class GatePlaces:
    """Indices among the layer's operands. None stands for one that is left out."""

    input_weights: int
    recurrent_weights: int
    bias: int
    peephole: int | None
    normalization: int | None
    auxiliary_weights: int | None


@dataclass(frozen=True, slots=True)
class LstmPlaces:
    """One direction of an LSTM."""

    input_gate: GatePlaces | None
    """Without one, the cell admits as much as it forgets."""
    forget_gate: GatePlaces
    cell_gate: GatePlaces
    output_gate: GatePlaces
    projection: int | None
    projection_bias: int | None
    hidden: int
    cell: int

    @classmethod
    def of(
        cls,
        site: Site,
        first: int,
        state: int,
        normalization: int | None = None,
        auxiliary: int | None = None,
    ) -> "LstmPlaces":
        """Each argument is where a run of operands starts. Most runs have one operand for each gate."""

        def given(start: int | None, offset: int) -> int | None:
            return start + offset if start is not None and site.optional_input(start + offset) else None

        def gate(number: int, peephole: int | None) -> GatePlaces:
            weights = first + number
            optional = given(normalization, number), given(auxiliary, number)
            return GatePlaces(weights, weights + 4, weights + 11, peephole, *optional)

        shapes = site.input(state).static_shape, site.input(state + 1).static_shape
        sizes = {math.prod(shape) for shape in shapes if shape}
        require(given(first, 15) or len(sizes) < 2, "its two states differ in size, and it has no projection")
        return cls(
            input_gate=gate(0, given(first, 8)) if given(first, 0) else None,
            forget_gate=gate(1, given(first, 9)),
            cell_gate=gate(2, None),
            output_gate=gate(3, given(first, 10)),
            projection=given(first, 15),
            projection_bias=given(first, 16),
            hidden=state,
            cell=state + 1,
        )
