"""The promises of the backend interface, which hold whatever the kernels."""

import gc
import subprocess
import sys
import tracemalloc
import weakref
from dataclasses import replace

import numpy as np
import pytest

from dinfer.errors import BackendError, Error, InputError
from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.files import read_model
from dinfer.ir.graph import STRING, Graph, Layer, State, TensorInfo, Weight
from dinfer_workers.backends.reference.kernel import kernel_table

ONES = np.ones(4, np.float32)


def build(text, inputs, outputs, constants=None, state=(), shape=(4,), dtype=np.float32):
    """A TFLite graph from statements such as `c = ADD a b`, with semicolons between them."""
    statements = [statement.split() for statement in text.split(";")]
    layers = tuple(Layer(name, f"tflite.{op}", tuple(reads), (name,)) for name, _, op, *reads in statements)
    constants = constants or {}
    tensors = {
        n: TensorInfo(n, np.dtype(dtype), shape) for layer in layers for n in layer.reads + layer.writes
    }
    tensors |= {name: TensorInfo(name, value.dtype, value.shape) for name, value in constants.items()}
    weights = {name: Weight.of(value) for name, value in constants.items()}
    return Graph("tflite", "test", tuple(inputs), tuple(outputs), layers, tensors, weights, tuple(state))


@pytest.fixture
def register(monkeypatch):
    builders = kernel_table("tflite").builders
    return lambda op, builder: monkeypatch.setitem(builders, op, (builder, None, None))


@pytest.fixture
def calls(register):
    """The operands on which the operator SPY has run."""
    seen = []
    register("SPY", lambda site: lambda value: seen.append(value) or value)
    return seen


def test_only_the_layers_behind_the_wanted_outputs_run(backend, calls):
    workload = backend.compile(build("a = ADD x x; b = SPY a", "x", "ab"))
    assert workload.run({"x": ONES}, outputs=["a"])["a"].tolist() == [2] * 4
    assert not calls
    assert list(workload.run({"x": ONES})) == ["a", "b"]
    assert len(calls) == 1


def test_what_depends_only_on_constants_is_evaluated_once(backend, calls):
    graph = build("a = ADD w w; b = SPY a; y = MUL x b", "x", "y", {"w": ONES})
    assert backend.support(graph) == {}
    assert not calls
    workload = backend.compile(graph)
    assert [workload.run({"x": ONES * n})["y"][0] for n in (1, 2)] == [2, 4]
    assert len(calls) == 1


def test_constants_that_do_not_fit_together_fail_when_compiling(backend):
    with pytest.raises(BackendError, match="'y'"):
        backend.compile(build("y = ADD v w", "", "y", {"v": ONES, "w": ONES[:3]}))


def test_results_share_memory_with_nothing(backend):
    constants = {"w": ONES, "s": np.array([4], np.int32)}
    graph = build("a = RESHAPE x s; b = RESHAPE w s; c = ADD x w; d = RESHAPE c s", "x", "abcdwx", constants)
    workload, given = backend.compile(graph), ONES.copy()
    for _ in range(2):
        for name, array in workload.run({"x": given}).items():
            assert array.tolist() == [2 if name in "cd" else 1] * 4
            array[:] = -1
    assert given.tolist() == [1] * 4


def test_a_kernel_cannot_write_to_an_input(backend, register):
    register("VANDAL", lambda site: lambda value: value.fill(0))
    given = ONES.copy()
    with pytest.raises(Error, match="read-only"):
        backend.compile(build("y = VANDAL x", "x", "y")).run({"x": given})
    assert given.all()
    assert given.flags.writeable


@pytest.mark.filterwarnings("error")
def test_a_scalar_result_is_an_array_and_its_overflow_is_silent(backend):
    huge = np.array(1e30, np.float32)
    folded = backend.compile(build("y = MUL w w", "", "y", {"w": huge}, shape=())).run({})
    computed = backend.compile(build("y = MUL x x", "x", "y", shape=())).run({"x": huge})
    for y in (folded["y"], computed["y"]):
        assert (type(y), y.dtype, y.shape, y.item()) == (np.ndarray, np.float32, (), np.inf)


def test_strings_pass_as_bytes(backend):
    graph = build("y = RESHAPE x s", "x", "y", {"s": np.array([2, 1], np.int32)}, dtype=STRING)
    assert backend.compile(graph).run({"x": np.array([b"\xff\0", b""], object)})["y"].tolist() == [
        [b"\xff\0"],
        [b""],
    ]


def test_a_missing_input_or_unknown_output_is_named(backend):
    workload = backend.compile(build("y = ADD x x", "x", "y"))
    with pytest.raises(InputError, match="'x'"):
        workload.run({})
    with pytest.raises(InputError, match="'z'"):
        workload.run({"x": ONES}, outputs=["z"])


def test_each_sequence_has_its_own_state(backend):
    state = [State("old", "new", Weight.of(ONES))]
    workload = backend.compile(build("y = MUL old x; new = ADD old x", "x", ["y", "new"], state=state))
    first, second, inputs = {}, {}, {"x": ONES}
    answers = [
        workload.run(inputs, ["y"], sequence)["y"][0]
        for sequence in (first, first, second, None, first, None)
    ]
    assert answers == [1, 2, 1, 1, 3, 1]
    workload.run(inputs, state=second)["new"][:] = 0
    with pytest.raises(InputError):
        workload.run({"x": ONES[:3]}, state=second)
    assert workload.run(inputs, state=second)["y"][0] == 3


def test_state_that_a_layer_updates_in_place(backend, register):
    def accumulate(site):
        site.updates(1)
        return lambda value, total: (total, total + value)

    register("ACCUMULATE", accumulate)
    state = [State("total", "total", Weight.of(ONES))]
    workload = backend.compile(build("a = ACCUMULATE x total; b = ACCUMULATE x total", "x", "a", state=state))
    sequence = {}
    assert [workload.run({"x": ONES}, state=sequence)["a"][0] for _ in range(3)] == [1, 3, 5]


def chain(length, **options):
    text = ";".join(f"t{index + 1} = ADD t{index} w" for index in range(length))
    return build(text, ["t0"], [f"t{length}"], **options)


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_intermediates_are_freed_after_their_last_use(backend):
    data = np.ones(1 << 18, np.float32)
    workload = backend.compile(chain(40, constants={"w": ONES[:1]}, shape=data.shape))
    assert peak_bytes(lambda: workload.run({"t0": data})) < 3 * data.nbytes


def test_support_reads_no_weight(backend):
    graph = build("y = FULLY_CONNECTED x w", "x", "y", shape=(4096, 4096))
    graph = replace(graph, constants={"w": Weight(None, 0, 4 * 4096**2)})
    assert backend.support(graph) == {}
    assert peak_bytes(lambda: backend.support(graph)) < 1 << 20


def test_a_very_deep_graph_runs(backend):
    graph = chain(20_000, constants={"w": ONES})
    assert backend.support(graph) == {}
    assert backend.compile(graph).run({"t0": ONES})["t20000"].tolist() == [20_001] * 4


@pytest.fixture
def model_file(tmp_path):
    graph = build("y = FULLY_CONNECTED x w", "x", "yw", {"w": np.eye(4, dtype=np.float32)})
    get_dialect("tflite").write(graph, tmp_path / "model.tflite")
    return tmp_path / "model.tflite"


def test_a_workload_lets_go_of_the_model_file(backend, model_file):
    graph = read_model(model_file)
    mapping = weakref.ref(graph.constants["w"].source.bytes.obj)
    workload = backend.compile(graph)
    del graph
    gc.collect()
    assert mapping() is None
    assert workload.run({"x": ONES})["y"].tolist() == [[1] * 4]


def test_tflite_models_import_neither_onnx_nor_an_engine(model_file):
    script = f"""
import sys
from dinfer.ir.dialects.files import read_model
from dinfer_workers.backends.reference import ReferenceBackend
ReferenceBackend().compile(read_model({str(model_file)!r}))
print(*sorted({{"onnx", "onnxruntime", "ai_edge_litert.interpreter"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
