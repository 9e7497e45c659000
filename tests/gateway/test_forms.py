"""A form that is known must be treated as it was when it was new."""

from types import SimpleNamespace

import numpy as np
import pytest

from dinfer.dialects.files import read_signatures
from dinfer.errors import InputError
from dinfer.gateway.catalogue import Offer, Policy
from dinfer.gateway.forms import read_submission
from dinfer.gateway.regions import Regions
from dinfer.runtime.signature import Signature
from dinfer.wire.generated import inference_pb2 as pb
from tests.support.models import floats, onnx_file


def served(tmp_path, kind="float[n]", version="1"):
    (graph,) = read_signatures(
        onnx_file(tmp_path, f"({kind} x) => ({kind} y) {{ y = Identity(x) }}")
    ).values()
    wiring = SimpleNamespace(name="m", version=version, signature=Signature(graph))
    return SimpleNamespace(wiring=wiring, offer=Offer(version, Policy()), signature=wiring.signature)


def submit(model, *blobs, datatype="FP32", request_id="", **more):
    inputs = [{"name": "x", "datatype": datatype, "shape": [2]}]
    request = pb.ModelInferRequest(
        model_name="m", id=request_id, inputs=inputs, raw_input_contents=blobs, **more
    )
    submission = read_submission(request.SerializeToString())
    return submission.form.check(submission.blobs, model, Regions(False), 1 << 20)


def test_only_the_bytes_of_a_known_form_are_checked_again(tmp_path):
    model = served(tmp_path)
    first, _ = submit(model, floats(2).tobytes(), request_id="a")
    second, inputs = submit(model, floats(2, seed=1).tobytes(), request_id="b")
    assert second is first
    np.testing.assert_array_equal(inputs["x"], floats(2, seed=1), strict=True)
    for blobs in ([bytes(7)], [bytes(12)], [bytes(8), bytes(8)]):
        with pytest.raises(InputError):
            submit(model, *blobs)


def test_a_known_form_is_checked_against_a_new_version(tmp_path):
    submit(served(tmp_path), bytes(8))
    with pytest.raises(InputError, match=r"expected \[3\]"):
        submit(served(tmp_path, "float[3]", "2"), bytes(8))


def test_booleans_are_made_0_or_1_every_time(tmp_path):
    model = served(tmp_path, "bool[n]")
    for _ in range(2):
        assert submit(model, b"\x07\x00", datatype="BOOL")[1]["x"].tobytes() == b"\x01\x00"


@pytest.mark.parametrize("classes", [0, 1])
def test_each_reply_has_its_own_id_shape_and_values(tmp_path, classes):
    outputs = [{"name": "y", "parameters": {"classification": {"int64_param": classes}}}]
    terms, _ = submit(served(tmp_path), bytes(8), outputs=outputs)
    for seed, (size, request_id) in enumerate([(2, "é"), (2, ""), (5000, "x" * 200), (2, "b")]):
        reply = terms.reply(request_id, {"y": (y := floats(size, seed=seed))})
        response = pb.ModelInferResponse.FromString(reply.serialized())
        assert (response.id, response.model_version) == (request_id, "1")
        assert list(response.outputs[0].shape) == [classes or size]
        (data,) = response.raw_output_contents
        assert data.endswith(f"{y.max():f}:{y.argmax()}".encode()) if classes else data == y.tobytes()
        streamed = pb.ModelStreamInferResponse.FromString(reply.serialized_for_a_stream()).infer_response
        assert streamed.parameters.pop("triton_final_response").bool_param
        assert streamed == response
