"""The cuda backend, as far as that goes with no GPU: its provider option names one that is present."""

import numpy as np
import onnxruntime
import pytest

import dinfer
from dinfer.backend import BackendError, LayersFailed, UsageError
from dinfer.backend.discovery import compile_on
from dinfer.cli.commands.backends import backends
from dinfer.ir.dialects.files import read_model
from dinfer_workers.backends import cuda
from dinfer_workers.backends.cuda import CUDA, CudaBackend
from dinfer_workers.backends.onnxruntime.provider import CPU, misplaced
from tests.compiler.passes.cases import SAME, conv, inputs_for, tflite_case
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, onnx_file

# It is in every CPU build and has a kernel for no standard operator. With none of its own, it calls nothing.
IDLE = "AzureExecutionProvider"
PROVIDERS = onnxruntime.get_available_providers()
without_cuda = pytest.mark.skipif(CUDA in PROVIDERS, reason="this onnxruntime has CUDA")
with_an_idle_provider = pytest.mark.skipif(IDLE not in PROVIDERS, reason=f"this onnxruntime has no {IDLE}")


@pytest.fixture(params=["onnx", "tflite"])
def path(request, tmp_path):
    if request.param == "onnx":
        text = "(float[N, 3] x) => (float[N, 2] y) { a = MatMul(x, w) y = Relu(a) }"
        return onnx_file(tmp_path, text, w=floats(3, 2))
    layers = [conv("y = CONV_2D x w bias", SAME)]
    return tflite_case(tmp_path, {"x": (1, 4, 4, 3)}, layers, w=floats(2, 3, 3, 3), bias=floats(2))


def load(path, **options):
    options = {f"cuda.{key}": value for key, value in options.items()}
    return dinfer.load(path, backends=["cuda", "reference"], options=options, keep_slivers=True)


def reasons_of(model):
    assert [partition.backend for partition in model.plan.partitions] == ["reference"]
    return [refusals["cuda"] for refusals in model.plan.refusals.values()]


@without_cuda
def test_with_no_gpu_it_is_absent_and_says_why(path, capsys):
    with load(path) as model:
        assert all("no CUDA provider; install dinfer[gpu]" in reason for reason in reasons_of(model))
    backends()
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("cuda"))
    assert "install dinfer[gpu]" in row


@without_cuda
def test_it_says_when_the_two_packages_were_installed_in_the_wrong_order(monkeypatch):
    monkeypatch.setattr(cuda, "version", {"onnxruntime-gpu": "1.32.0"}.get)
    with pytest.raises(BackendError, match=r"--force-reinstall --no-deps onnxruntime-gpu==1\.32\.0"):
        CudaBackend().device()


@without_cuda
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_does_not_load_is_not_replaced_by_the_cpu(path):
    graph = read_model(path)
    assert set(CudaBackend().support(graph)) == {layer.name for layer in graph.layers}
    with pytest.raises(BackendError, match=f"could not load {CUDA}"):
        CudaBackend().compile(graph)


def test_it_says_when_the_driver_is_missing(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(cuda, "_DRIVER", "libabsent.so.1")
    with pytest.raises(BackendError, match="no NVIDIA driver"):
        CudaBackend().device()


def test_an_unknown_provider():
    with pytest.raises(BackendError, match=f"no 'Cuda'; it has .*{CPU}"):
        CudaBackend({"provider": "Cuda"}).device()


def test_it_runs_on_the_provider_that_is_named(path):
    with load(path, provider=CPU) as model:
        assert [partition.backend for partition in model.plan.partitions] == ["cuda"]
        assert_close(model.run(inputs_for(path)), own_engine(path, inputs_for(path)))


@with_an_idle_provider
def test_it_claims_no_layer_that_the_provider_leaves_to_the_cpu(path):
    with load(path, provider=IDLE) as model:
        reasons = reasons_of(model)
    assert len(reasons) == len(read_model(path).layers)
    assert all(f"{IDLE} leaves its" in reason for reason in reasons)


@with_an_idle_provider
def test_layers_that_end_up_on_the_cpu_are_handed_back(path):
    with pytest.raises(LayersFailed) as raised:
        CudaBackend({"provider": IDLE}).compile(graph := read_model(path))
    assert set(raised.value.reasons) == {layer.name for layer in graph.layers}


def test_only_arithmetic_on_shapes_may_stay_on_the_cpu(tmp_path):
    text = """(float[N, 3] x, bool c) => (float[N, 3] y) {
        s = Shape(x)
        n = Gather(s, first)
        count = Cast<to = 1>(n)
        mean = Div(x, count)
        y = If(c) <then_branch = a () => (float[N, 3] p) { size = Mul(s, s) p = Expand(mean, size) },
                   else_branch = b () => (float[N, 3] q) { q = Neg(mean) }>
    }"""
    graph = read_model(onnx_file(tmp_path, text, first=np.int64(0)))
    everything = {inner.name: inner.op_type for layer in graph.layers for inner in layer.walk()}
    assert set(misplaced(graph, everything)) == {"mean", "y"}
    assert misplaced(graph, {name: everything[name] for name in ("n", "count", "size")}) == {}


def test_a_node_that_onnxruntime_made_is_excused_only_where_there_are_shapes(tmp_path):
    graph = read_model(onnx_file(tmp_path, "(float[2] x) => (float[2] y) { y = HardSwish(x) }"))
    assert misplaced(graph, {"inlined": "Mul"}) == {"inlined": "Mul"}


def test_tf32_is_off_unless_it_is_asked_for():
    assert CudaBackend().provider.options == {"use_tf32": "0"}
    asked = CudaBackend({"tf32": True, "provider_options": "device_id=1,prefer_nhwc=1"})
    assert asked.provider.options == {"use_tf32": "1", "device_id": "1", "prefer_nhwc": "1"}
    assert CudaBackend({"provider": CPU}).provider.options == {}
    with pytest.raises(UsageError, match="KEY=VALUE"):
        CudaBackend({"provider_options": "device_id"})


def test_an_instance_that_nobody_asked_for_its_device_loads_the_libraries_before_it_compiles(
    path, monkeypatch
):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(cuda, "_load_nvidia_libraries", lambda: "The CUDA provider lacks libcudnn.")
    with pytest.raises(BackendError, match="lacks libcudnn"):
        compile_on(CudaBackend(), read_model(path))


@with_an_idle_provider
def test_the_layers_that_check_indices_are_never_handed_back(tmp_path):
    path = onnx_file(tmp_path, "(int64[2] i) => (float[2] y) { y = Gather(x, i) }", x=floats(3))
    with pytest.raises(LayersFailed) as raised:
        CudaBackend({"provider": IDLE}).compile(read_model(path))
    assert list(raised.value.reasons) == ["y"]
