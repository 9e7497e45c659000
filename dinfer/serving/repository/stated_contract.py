"""The contract of a model that has no graph, so that its config alone says what its tensors are."""

import math
from collections.abc import Sequence

from dinfer.errors import ModelError
from dinfer.ir.graph import TensorInfo, format_shape
from dinfer.runtime.wire.generated.inference_pb2 import ModelConfig
from dinfer.serving.gateway.contract import Contract, Sizes, TensorSpec
from dinfer.serving.repository.entries import Listed, Listing


def stated_contract(listing: Listing, config: ModelConfig) -> Contract:
    """`config` is what clients are told."""
    batch: Sizes = (None,) * bool(listing.max_batch_size)
    inputs, outputs = _specs("input", listing.inputs, batch), _specs("output", listing.outputs, batch)
    if both := inputs.keys() & set(listing.made_inputs):
        raise ModelError(f"Its config lists {min(both)!r} both as an input and as a control_input.")
    return Contract(
        inputs, outputs, config.platform or config.backend, config.backend, config.SerializeToString()
    )


def _specs(side: str, tensors: Sequence[Listed], batch: Sizes) -> dict[str, TensorSpec]:
    specs: dict[str, TensorSpec] = {}
    for name, dtype, dims, inner, optional in tensors:
        what = f"the {side} {name[:200]!r}"
        if name in specs:
            raise ModelError(f"Its config lists {what} twice.")
        if dtype is None or not dims or inner is None:
            raise ModelError(f"Its config must give the data_type and the dims of {what}.")
        if _count(dims) != _count(inner):
            shapes = f"{format_shape(dims)} and {format_shape(inner)}"
            raise ModelError(f"In its config, the dims of {what} and its reshape differ in size: {shapes}.")
        info = TensorInfo(name, dtype, batch + dims, optional=optional)
        specs[name] = TensorSpec(info, name, None if inner == dims else batch + inner)
    return specs


def _count(sizes: Sizes) -> tuple[int, int]:
    return sizes.count(None), math.prod(size for size in sizes if size is not None)
