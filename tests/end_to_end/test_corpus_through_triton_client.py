"""Published models through Ray and gRPC, to Triton's own client."""

import onnx
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

import dinfer
from tests.support import corpus
from tests.support.engines import assert_close, assert_identical, litert_interpreter, own_engine
from tests.support.models import minilm, minilm_inputs
from tests.support.processes import wait_until_idle

pytestmark = pytest.mark.usefixtures("ray_address")


def infer(server, model, inputs):
    tensors = [
        triton.InferInput(n, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for n, a in inputs.items()
    ]
    with triton.InferenceServerClient(server.address) as client:
        result = client.infer(model, tensors, client_timeout=60)
        return [result.as_numpy(output.name) for output in client.get_model_metadata(model).outputs]


def random_inputs(server, name, model="m", seed=0):
    graph = server.plans[model].graph
    return corpus.random_inputs(name, [graph.tensors[tensor] for tensor in graph.inputs], seed)


IN_THREE_STAGES = [
    "mobilenet_v2_224_int8.tflite",
    "mediapipe_face_sparse_fp16.tflite",
    "keras_ocr_bilstm_while_hybrid.tflite",
    "microwakeword_okay_nabu_int8.tflite",
    "retinaface_qdq_int8.onnx",
    "shufflenet_v2_qoperator_int8.onnx",
    "silero_vad_if.onnx",
]


@pytest.fixture(scope="module")
def three_stages(ray_address, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in IN_THREE_STAGES:
        (folder / name).symlink_to(corpus.path(name))
    with dinfer.serve(folder, stages=3, replicas=1) as server:
        yield server


@pytest.mark.parametrize("name", IN_THREE_STAGES)
def test_a_model_in_three_stages_gives_its_own_engines_answer(three_stages, name):
    server, model = three_stages, corpus.path(name).stem
    for seed in range(2):
        inputs = random_inputs(server, name, model, seed)
        compare = assert_identical if name.endswith(".tflite") else assert_close
        compare(infer(server, model, inputs), own_engine(corpus.path(name), inputs))
    with dinfer.Client(server.address) as client:
        workers = [w for w in client.status()["workers"] if model in {p["model"] for p in w["partitions"]}]
        assert len({worker["pid"] for worker in workers}) == len(server.plans[model].stages) > 1
        wait_until_idle(client)


def test_minilm_in_three_stages():
    with dinfer.serve(minilm(), stages=3, replicas=1) as server:
        for inputs in (minilm_inputs(1, 128), minilm_inputs(4, 9)):
            assert_close(infer(server, "model", inputs), own_engine(minilm(), inputs))


def test_one_model_across_mock_reference_and_a_tuned_backend(tmp_path):
    """The reference runs every corpus model whole, so this one gets a last layer that only the engine has."""
    name, path = "st_mobilenet_v2_035_f32.onnx", tmp_path / "m.onnx"
    model = onnx.load(corpus.path(name))
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.node.add(op_type="QuickGelu", domain="com.microsoft", input=["dense"], output=["gated"])
    model.graph.output[0].name = "gated"
    onnx.save(model, path)
    with dinfer.serve(path, replicas=1, backends="mock,reference,onnxruntime", keep_slivers=True) as server:
        assert {stage.backend for stage in server.plans["m"].stages} == {"mock", "reference", "onnxruntime"}
        inputs = random_inputs(server, name)
        assert_close(infer(server, "m", inputs), own_engine(path, inputs))


def test_further_signatures_are_further_models_on_the_same_workers():
    name = "lyra_quantizer_f32.tflite"
    with (
        dinfer.serve(corpus.path(name), name="m", stages=2, replicas=1) as server,
        dinfer.Client(server.address) as client,
    ):
        assert (list(server.plans), len(client.status()["workers"])) == (["m", "m.encode"], 2)
        for model, signature in (("m", "decode"), ("m.encode", "encode")):
            runner = litert_interpreter(corpus.path(name)).get_signature_runner(signature)
            by_tensor = random_inputs(server, name, model)
            inputs = {
                alias: by_tensor[detail["name"]] for alias, detail in runner.get_input_details().items()
            }
            expected = runner(**inputs)
            assert_identical(client.infer(model, inputs, outputs=list(expected)), list(expected.values()))
