"""A model as the protocol describes it."""

from dinfer.errors import ModelError
from dinfer.graph import TensorInfo
from dinfer.runtime.signature import Signature
from dinfer.runtime.wiring import Wiring
from dinfer.wire.datatypes import DATATYPES
from dinfer.wire.generated import inference_pb2 as pb


def check_servable(signature: Signature) -> None:
    for info in (*signature.inputs, *signature.outputs):
        if info.dtype not in DATATYPES:
            kind = "not a tensor" if info.dtype is None else info.dtype
            raise ModelError(
                f"{info.name!r} is {kind}, which the Open Inference Protocol cannot carry; "
                f"the model can still run with dinfer.load."
            )


def model_metadata(model: Wiring) -> pb.ModelMetadataResponse:
    inputs, outputs = (
        [
            pb.ModelMetadataResponse.TensorMetadata(name=t.name, datatype=_datatype(t), shape=_dims(t))
            for t in tensors
        ]
        for tensors in (model.signature.inputs, model.signature.outputs)
    )
    return pb.ModelMetadataResponse(
        name=model.name, versions=[model.version], platform=model.platform, inputs=inputs, outputs=outputs
    )


def model_config(model: Wiring) -> pb.ModelConfig:
    config = pb.ModelConfig(name=model.name, platform=model.platform, backend="dinfer")
    for entries, tensors in (
        (config.input, model.signature.inputs),
        (config.output, model.signature.outputs),
    ):
        for info in tensors:
            data_type = "TYPE_" + _datatype(info).replace("BYTES", "STRING")
            entries.add(name=info.name, data_type=data_type, dims=_dims(info))
    return config


def _datatype(info: TensorInfo) -> str:
    assert info.dtype is not None
    return DATATYPES[info.dtype]


def _dims(info: TensorInfo) -> list[int]:
    """The protocol has no way to say that the rank is unknown."""
    return [-1] if info.shape is None else [dim if isinstance(dim, int) else -1 for dim in info.shape]
