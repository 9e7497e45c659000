"""A model's inputs and outputs, as the table that the core checks requests against."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dinfer.ir.graph import TensorInfo, format_shape
from dinfer.runtime.signature import Signature
from dinfer.runtime.wire.datatypes import DATATYPES
from dinfer.serving.gateway.catalogue import Offer
from dinfer.serving.gateway.contract import Sizes, TensorSpec


class Port(NamedTuple):
    name: str
    """As clients see it, as is the shape."""
    aliases: Sequence[str]
    tensor: str
    """The model's own name for it."""
    datatype: str
    shape: Sizes | None
    shape_text: str
    reshape: Sizes | None
    optional: bool
    labels: Sequence[str]


def ports_of(signature: Signature, offer: Offer) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs, of a signature as clients see it."""

    def port(info: TensorInfo, aliases: Mapping[str, str], specs: Mapping[str, TensorSpec]) -> Port:
        assert info.dtype is not None  # or the model would not be served
        spec, labels = specs.get(info.name, TensorSpec(info, info.name)), offer.policy.labels
        others = [alias for alias, name in aliases.items() if name == info.name != alias]
        return Port(
            info.name,
            others,
            spec.tensor,
            DATATYPES[info.dtype],
            None
            if info.shape is None
            else tuple(dim if isinstance(dim, int) else None for dim in info.shape),
            format_shape(info.shape),
            spec.reshape,
            info.optional,
            next((labels[name].names for name in (info.name, *others) if name in labels), ()),
        )

    contract = offer.contract
    return (
        [port(info, signature.input_names, contract.inputs if contract else {}) for info in signature.inputs],
        [
            port(info, signature.output_names, contract.outputs if contract else {})
            for info in signature.outputs
        ],
    )
