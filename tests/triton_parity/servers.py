"""Asks a server in each of Triton's ways, and gives outcomes that can be compared."""

import contextlib
import json
import re
from dataclasses import dataclass, field

import grpc
import numpy as np
import tritonclient.grpc as by_grpc
import tritonclient.http as by_http
from tritonclient.utils import InferenceServerException

from tests.support.triton import fetch, stream, tensors

SECONDS = 60


@dataclass
class Answer:
    model: str
    version: str
    id: str
    outputs: dict
    """The type, shape and values of each."""
    order: list = field(compare=False)

    def __getitem__(self, name):
        return self.outputs[name][2]

    @property
    def seen(self):
        """What a model has described in JSON."""
        return json.loads(np.ravel(self["text"])[0])


@dataclass
class Failure:
    """The servers' own words differ. The models' are marked <<so>>, and must arrive."""

    status: str
    message: str = field(compare=False)
    models_words: list = field(init=False)

    def __post_init__(self):
        self.models_words = re.findall("<<(.*?)>>", self.message)


@dataclass
class Page:
    status: int
    content_type: str
    bodies: list
    """One, or one for each event."""


class Server:
    def __init__(self, address, http_address):
        self.address, self.http_address = address, http_address

    def client(self, api=by_grpc):
        return api.InferenceServerClient(self.address if api is by_grpc else self.http_address)

    def call(self, api, method, *arguments, **options):
        with self.client(api) as client:
            try:
                return getattr(client, method)(*arguments, **options)
            except InferenceServerException as error:
                return _failure(error)

    def infer(self, api, model, inputs, outputs=(), **options):
        asked = [api.InferRequestedOutput(name) for name in outputs] or None
        limit = {"client_timeout": SECONDS} if api is by_grpc else {}
        result = self.call(api, "infer", model, _tensors(inputs, api), outputs=asked, **limit, **options)
        return result if isinstance(result, Failure) else _answer(result)

    def stream(self, *requests, empty_final=False):
        """For each message until the stream ends: its id, whether it is final, and what it holds."""
        messages = [_message(f"r{place}", *each, empty_final) for place, each in enumerate(requests)]
        with grpc.insecure_channel(self.address) as channel:
            # Triton's client hides the id and the flag of an error.
            stub = by_grpc.service_pb2_grpc.GRPCInferenceServiceStub(channel)
            return [_part(each) for each in stub.ModelStreamInfer(iter(messages), timeout=SECONDS)]

    @contextlib.contextmanager
    def streaming(self, model, inputs, **options):
        """By Triton's client. Gives the client, and a function that takes the next outcome."""

        def outcome(result):
            return _failure(result) if isinstance(result, Exception) else _answer(result)

        with stream(self.address) as (client, take):
            self.send(client, model, inputs, **options)
            yield client, lambda: outcome(take())

    @staticmethod
    def send(client, model, inputs, **options):
        client.async_stream_infer(model, _tensors(inputs), **options)

    def post(self, path, body):
        text = body if isinstance(body, str) else json.dumps(body)
        response = fetch(self.http_address, "POST", f"/v2/models/{path}", text)
        kind, text = response.headers["Content-Type"], response.body.decode()
        if kind.startswith("text/event-stream"):
            assert re.fullmatch(r"(data: .*\n\n)*", text), text
            return Page(response.status, kind, [_body(each) for each in re.findall("data: (.*)", text)])
        return Page(response.status, kind, [_body(text)])


def _tensors(inputs, api=by_grpc):
    def array(value):
        return np.array([value.encode()], object) if isinstance(value, str) else value

    return tensors({name: array(value) for name, value in inputs.items()}, api)


def _message(request_id, model, inputs, empty_final):
    message = by_grpc.service_pb2.ModelInferRequest(model_name=model, id=request_id)
    for each in _tensors(inputs):
        message.inputs.add(name=each.name(), datatype=each.datatype(), shape=each.shape())
        message.raw_input_contents.append(each._get_content())
    if empty_final:
        message.parameters["triton_enable_empty_final_response"].bool_param = True
    return message


def _part(message):
    response = message.infer_response
    flag = response.parameters.get("triton_final_response")
    is_final = flag and flag.bool_param
    if message.error_message:
        return response.id, is_final, Failure("", message.error_message)
    return response.id, is_final, _answer(by_grpc.InferResult(response)).outputs


def _answer(result):
    head = result.get_response() if isinstance(result, by_http.InferResult) else result.get_response(True)
    outputs = {}
    for output in head.get("outputs", []):
        array = result.as_numpy(output["name"])
        outputs[output["name"]] = output["datatype"], array.shape, array.tolist()
    return Answer(head["model_name"], head.get("model_version"), head.get("id", ""), outputs, list(outputs))


def _failure(error):
    return Failure(str(error.status()).removeprefix("StatusCode."), error.message())


def _body(text):
    body = json.loads(text)
    if "error" in body:
        assert len(body) == 1, body
        return Failure("", body["error"])
    # Triton adds these to each answer of an ensemble, though it is in no sequence. dinfer does not.
    unasked = {"sequence_id": 0, "sequence_start": False, "sequence_end": False}
    return {key: value for key, value in body.items() if (key, value) not in unasked.items()}
