"""A request's form is all of it but its id and its tensors' bytes.

Clients send the same form again and again, so what its checks come to is kept for the next.
"""

import json
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from dinfer.client.messages import SEQUENCE_MODELS
from dinfer.gateway.batching import rows_of
from dinfer.gateway.inputs import decode_inputs
from dinfer.gateway.models import Served
from dinfer.gateway.outputs import encode_outputs, wanted_outputs
from dinfer.gateway.parameters import Step, step_of, whole_number
from dinfer.gateway.raw_request import Blobs, split_request
from dinfer.gateway.regions import Regions
from dinfer.gateway.reply import Reply
from dinfer.graph import STRING, Array
from dinfer.wire.arrays import to_buffer
from dinfer.wire.generated import inference_pb2 as pb

_FORMS_KEPT, _LARGEST_KEPT_BYTES = 512, 8 << 10
_NO_RESPONSE = pb.ModelInferResponse()


class Terms:
    """What a form comes to, for one version of a model."""

    def __init__(
        self, request: pb.ModelInferRequest, served: Served, inputs: Mapping[str, Array], regions: Regions
    ) -> None:
        self.offer, self._name, self._version = served.offer, served.wiring.name, served.wiring.version
        self._wanted = wanted_outputs(request, served.signature, self.offer.contract, regions)
        self.outputs = tuple(output.tensor for output in self._wanted)
        self.priority = whole_number(request.parameters, "priority") or self.offer.policy.default_priority
        self.timeout, self.queue_timeout = self.offer.policy.timeouts(
            whole_number(request.parameters, "timeout") / 1e6
        )
        self.rows = (self.offer.policy.max_batch and rows_of(inputs)) or 1
        self.layout = [(name, array.shape, array.dtype) for name, array in inputs.items()]
        self.sizes = [array.nbytes for array in inputs.values()]
        self.has_windows = any(output.window for output in self._wanted)
        self._last_outline: object = None
        self._response, self._head = _NO_RESPONSE, b""

    def reply(self, request_id: str, results: Mapping[str, Array]) -> Reply:
        arrays = [results[name] for name in self.outputs]
        outline = [(array.dtype, array.shape) for array in arrays]
        if outline == self._last_outline:
            return Reply(self._response, self._head, request_id, list(map(to_buffer, arrays)))
        response = pb.ModelInferResponse(model_name=self._name, model_version=self._version)
        if self.offer.sequence_models:
            response.parameters[SEQUENCE_MODELS].string_param = json.dumps(self.offer.sequence_models)
        blobs = encode_outputs(response, self._wanted, results, self.offer.policy)
        self._response, self._head = response, response.SerializeToString()
        as_they_are = not any(output.classes or output.window for output in self._wanted)
        self._last_outline = outline if as_they_are and all(dtype != STRING for dtype, _ in outline) else None
        return Reply(response, self._head, request_id, blobs)


class Form:
    def __init__(self, request: pb.ModelInferRequest) -> None:
        self.name, self.version, self._request = request.model_name, request.model_version, request
        self._terms: Terms | None = None

    @cached_property
    def step(self) -> Step | None:
        return step_of(self._request.parameters)

    def check(
        self, blobs: Blobs, served: Served, regions: Regions, limit: int
    ) -> tuple[Terms, dict[str, Array]]:
        """Gives the inputs too."""
        terms = self._terms
        if terms is not None and terms.offer is served.offer and list(map(len, blobs)) == terms.sizes:
            return terms, {
                name: np.ndarray(shape, dtype, blob)
                for (name, shape, dtype), blob in zip(terms.layout, blobs, strict=True)
            }
        signature, contract = served.signature, served.offer.contract
        inputs = decode_inputs(self._request, blobs, signature, regions, limit)
        inputs = contract.for_model(inputs) if contract else inputs
        terms = Terms(self._request, served, inputs, regions)
        # A client's shared memory may go, and booleans and strings need a look at their bytes.
        if len(blobs) == len(inputs) and signature.has_only_numbers and not terms.has_windows:
            self._terms = terms
        return terms, inputs


class Submission(NamedTuple):
    form: Form
    id: str
    blobs: Blobs

    @classmethod
    def of(cls, request: pb.ModelInferRequest) -> "Submission":
        return cls(Form(request), request.id, request.raw_input_contents)


def read_submission(data: bytes | memoryview) -> Submission:
    if (parts := split_request(data)) is None:
        return Submission.of(pb.ModelInferRequest.FromString(data))  # type: ignore[arg-type]
    head, request_id, blobs = parts
    return Submission((_kept_form if len(head) <= _LARGEST_KEPT_BYTES else _form)(head), request_id, blobs)


def _form(head: bytes) -> Form:
    return Form(pb.ModelInferRequest.FromString(head))


_kept_form = lru_cache(_FORMS_KEPT)(_form)
