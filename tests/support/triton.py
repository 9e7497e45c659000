"""Triton's side of a test: its model repository, and its clients' tensors."""

import contextlib
import http.client
import queue

import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.models import onnx_file


def add_model(repository, name, source, config="", version=1, files=None, **constants):
    """`source` is a graph in ONNX's syntax, or a model's file. `files` has further texts, by name."""
    folder = repository / name / str(version)
    folder.mkdir(parents=True)
    if isinstance(source, str):
        onnx_file(folder, source, **constants)
    else:
        (folder / f"model{source.suffix}").write_bytes(source.read_bytes())
    for file_name, text in ({"config.pbtxt": config} | (files or {})).items():
        if text:
            (folder.parent / file_name).write_text(text)


def listed(side, name, dims, more="", kind="FP32"):
    """An `input` or `output` of a config.pbtxt."""
    return f'\n{side} {{ name: "{name}" data_type: TYPE_{kind} dims: {dims} {more} }}\n'


def tensors(arrays, api=tritonclient.grpc, **options):
    return [
        api.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, **options
        )
        for name, array in arrays.items()
    ]


def refusal(call, *arguments, **options):
    """The status, as a gRPC code's name or an HTTP number, and the text."""
    with pytest.raises(InferenceServerException) as raised:
        call(*arguments, **options)
    return str(raised.value.status()).removeprefix("StatusCode."), raised.value.message()


@contextlib.contextmanager
def stream(address):
    """Gives a client whose stream is open, and a function that takes the next result or error from it."""
    answers = queue.SimpleQueue()
    with tritonclient.grpc.InferenceServerClient(address) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        yield client, lambda: answers.get(timeout=60)


def fetch(address, method, path, body=None, headers=None, context=None):
    """One HTTP request, exactly as given. The response's `body` has been read."""
    connection = (
        http.client.HTTPSConnection(address, timeout=60, context=context)
        if context
        else http.client.HTTPConnection(address, timeout=60)
    )
    with contextlib.closing(connection):
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        response.body = response.read()
    return response
