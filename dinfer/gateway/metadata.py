"""A model as the protocol describes it."""

from collections.abc import Iterable
from typing import Any

from dinfer.errors import ModelError
from dinfer.gateway.catalogue import Offer
from dinfer.graph import TensorInfo, format_shape
from dinfer.runtime.signature import Signature
from dinfer.runtime.wiring import Wiring
from dinfer.wire.datatypes import DATATYPES
from dinfer.wire.generated import inference_pb2 as pb
from dinfer.wire.properties import input_properties


def check_servable(signature: Signature) -> None:
    for info in (*signature.inputs, *signature.outputs):
        if info.dtype not in DATATYPES:
            kind = "not a tensor" if info.dtype is None else info.dtype
            raise ModelError(
                f"{info.name!r} is {kind}, which the Open Inference Protocol cannot carry; "
                f"the model can still run with dinfer.load."
            )


def lacks_batch_dimension(signature: Signature) -> str:
    """Why not every tensor can have any number of rows, if that is so."""
    for info in (*signature.inputs, *signature.outputs):
        if info.shape == () or (info.shape and isinstance(info.shape[0], int)):
            return f"{info.name!r} is {format_shape(info.shape)}, with no free first dimension"
    return "" if signature.inputs else "it has no inputs"


def model_metadata(model: Wiring, versions: Iterable[str]) -> pb.ModelMetadataResponse:
    inputs, outputs = (
        [
            pb.ModelMetadataResponse.TensorMetadata(name=t.name, datatype=_datatype(t), shape=_dims(t))
            for t in tensors
        ]
        for tensors in (model.signature.inputs, model.signature.outputs)
    )
    return pb.ModelMetadataResponse(
        name=model.name,
        versions=versions,
        platform=model.platform,
        inputs=inputs,
        outputs=outputs,
        properties=input_properties(model.signature.inputs),
    )


def model_config(model: Wiring, offer: Offer) -> pb.ModelConfig:
    policy, signature = offer.policy, model.signature
    most = 0 if lacks_batch_dimension(signature) else policy.max_batch or 0
    config = pb.ModelConfig(name=model.name, platform=model.platform, backend="dinfer", max_batch_size=most)

    def described(info: TensorInfo) -> dict[str, Any]:
        dims = _dims(info)[1:] if most and info.shape else _dims(info)
        return {
            "name": info.name,
            "data_type": "TYPE_" + _datatype(info).replace("BYTES", "STRING"),
            "dims": dims,
        }

    for info in signature.inputs:
        config.input.add(**described(info), format=policy.input_formats.get(info.name))
    for info in signature.outputs:
        labels = policy.labels.get(info.name)
        config.output.add(**described(info), label_filename=labels.file_name if labels else "")
    if model.stateful:
        config.sequence_batching.max_sequence_idle_microseconds = round(policy.sequence_timeout * 1e6)
    elif offer.batching:
        batching = config.dynamic_batching
        batching.max_queue_delay_microseconds = round(policy.batch_delay * 1e6)
        batching.preferred_batch_size.extend(policy.preferred_batches)
        batching.default_priority_level = policy.default_priority
    return config


def _datatype(info: TensorInfo) -> str:
    assert info.dtype is not None
    return DATATYPES[info.dtype]


def _dims(info: TensorInfo) -> list[int]:
    """The protocol has no way to say that the rank is unknown."""
    return [-1] if info.shape is None else [dim if isinstance(dim, int) else -1 for dim in info.shape]
