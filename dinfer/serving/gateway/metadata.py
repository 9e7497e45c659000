"""A model as the protocol describes it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dinfer.errors import ModelError
from dinfer.ir.graph import Dim, TensorInfo
from dinfer.runtime.signature import Signature, lacks_batch_dimension
from dinfer.runtime.wire.datatypes import CONFIG_TYPES, DATATYPES
from dinfer.runtime.wire.generated import inference_pb2 as pb
from dinfer.runtime.wire.properties import answer_properties, input_properties
from dinfer.serving.gateway.contract import TensorSpec
from dinfer.serving.gateway.models import Served


def check_servable(signature: Signature) -> None:
    for info in (*signature.inputs, *signature.outputs):
        if info.dtype not in DATATYPES:
            kind = "not a tensor" if info.dtype is None else info.dtype
            raise ModelError(
                f"{info.name!r} is {kind}, which the Open Inference Protocol cannot carry; "
                f"the model can still run with dinfer.load."
            )


def model_metadata(served: Served, versions: Iterable[str]) -> pb.ModelMetadataResponse:
    signature = served.signature
    inputs, outputs = (
        [
            pb.ModelMetadataResponse.TensorMetadata(
                name=t.name, datatype=DATATYPES[_dtype(t)], shape=_dims(t.shape)
            )
            for t in tensors
        ]
        for tensors in (signature.inputs, signature.outputs)
    )
    return pb.ModelMetadataResponse(
        name=served.wiring.name,
        versions=versions,
        platform=(served.offer.contract or served.wiring).platform,
        inputs=inputs,
        outputs=outputs,
        properties=input_properties(signature.inputs) | answer_properties(served.offer.policy.decoupled),
    )


def model_config(served: Served) -> pb.ModelConfig:
    model, signature, offer = served.wiring, served.signature, served.offer
    policy, contract = offer.policy, offer.contract
    stated = pb.ModelConfig.FromString(contract.config if contract else b"")
    if model.is_program or policy.steps:
        return stated
    most = 0 if lacks_batch_dimension(signature) else policy.max_batch or 0
    config = pb.ModelConfig(
        name=model.name,
        platform=(contract or model).platform,
        backend=contract.backend if contract else "dinfer",
        max_batch_size=most,
        parameters={key: pb.ModelParameter(string_value=value) for key, value in policy.parameters.items()},
        default_model_filename=stated.default_model_filename,
        instance_group=stated.instance_group,
        version_policy=stated.version_policy if stated.HasField("version_policy") else None,
    )

    def described(info: TensorInfo, spec: TensorSpec | None) -> dict[str, Any]:
        first = int(bool(most and info.shape))
        return {
            "name": info.name,
            "data_type": CONFIG_TYPES[_dtype(info)],
            "dims": _dims(info.shape)[first:],
            "reshape": {"shape": _dims(spec.reshape)[first:]} if spec and spec.reshape else None,
        }

    for info in signature.inputs:
        fields = described(info, contract.inputs[info.name] if contract else None)
        config.input.add(**fields, format=policy.input_formats.get(info.name), optional=info.optional)
    for info in signature.outputs:
        fields, labels = (
            described(info, contract.outputs[info.name] if contract else None),
            policy.labels.get(info.name),
        )
        config.output.add(**fields, label_filename=labels.file_name if labels else "")
    if policy.decoupled:
        config.model_transaction_policy.decoupled = True
    if model.stateful:
        config.sequence_batching.CopyFrom(stated.sequence_batching)
        config.sequence_batching.max_sequence_idle_microseconds = round(policy.sequence_timeout * 1e6)
    elif served.queues and not offer.is_batched_unasked:
        batching = config.dynamic_batching
        batching.max_queue_delay_microseconds = round(policy.batch_delay * 1e6)
        batching.preferred_batch_size.extend(policy.preferred_batches)
        batching.default_priority_level = policy.default_priority
        if policy.limits_queue:
            queue = batching.default_queue_policy
            queue.default_timeout_microseconds = round((policy.default_timeout or 0) * 1e6)
            queue.allow_timeout_override = policy.timeout_limits == "queue"
    return config


def _dtype(info: TensorInfo) -> np.dtype[Any]:
    assert info.dtype is not None
    return info.dtype


def _dims(shape: Sequence[Dim] | None) -> list[int]:
    """The protocol has no way to say that the rank is unknown."""
    return [-1] if shape is None else [dim if isinstance(dim, int) else -1 for dim in shape]
