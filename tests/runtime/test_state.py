"""Models that remember, and models with several signatures."""

import numpy as np
import pytest

import dinfer
from dinfer.ir.graph import TensorInfo
from tests.support import corpus
from tests.support.engines import assert_identical, invoke, litert_interpreter
from tests.support.models import tflite_file, tflite_graph, tflite_layer

STATEFUL = [model["name"] for model in corpus.manifest()["models"] if model.get("stateful")] or ["absent"]


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("name", STATEFUL)
def test_interleaved_sequences_each_follow_an_interpreter_of_their_own(name, stages):
    judges = {sequence: litert_interpreter(corpus.path(name)) for sequence in (1, "1")}
    with dinfer.load(corpus.path(name), stages=stages, threads=1) as model:
        for step in range(8):
            sequence = (1, "1")[step % 2]
            inputs = corpus.random_inputs(name, model.inputs, step)
            assert_identical(model.run(inputs, sequence=sequence), invoke(judges[sequence], inputs.values()))
        model.end_sequence(np.int64(1))
        assert_identical(
            model.run(inputs, sequence=1), invoke(litert_interpreter(corpus.path(name)), inputs.values())
        )


def accumulator(start_is_computed):
    """Adds its input to a variable that starts at 6, and gives the sum squared."""
    handle = TensorInfo("v", None, (), details={"type": 13})
    variable = tflite_layer("VAR_HANDLE", "", "v", "VarHandleOptions", container=b"", shared_name=b"sum")
    doubling = [tflite_layer("ADD", "three three", "start", "AddOptions")] if start_is_computed else []
    constants = {"three": np.float32([3])} if start_is_computed else {"start": np.float32([6])}
    setup = tflite_graph(
        "",
        "",
        [variable, *doubling, tflite_layer("ASSIGN_VARIABLE", "v start", "")],
        {"v": handle, "start": (1,)},
        **constants,
    )
    layers = [
        tflite_layer("CALL_ONCE", "", "", "CallOnceOptions", init_subgraph_index=setup),
        variable,
        tflite_layer("READ_VARIABLE", "v", "old"),
        tflite_layer("ADD", "old x", "new", "AddOptions"),
        tflite_layer("ASSIGN_VARIABLE", "v new", ""),
        tflite_layer("SQUARE", "new", "y"),
    ]
    return tflite_graph("x", "y", layers, {"v": handle, **dict.fromkeys(["x", "old", "new", "y"], (1,))})


@pytest.mark.parametrize("start_is_computed", [False, True])
def test_a_variable_starts_fresh_unless_a_sequence_is_named(tmp_path, start_is_computed):
    with dinfer.load(tflite_file(tmp_path, accumulator(start_is_computed)), stages=9) as model:
        assert bool(model.plan.graph.state) != start_is_computed
        answers = [model.run({"x": [1]}, sequence=s)["y"].item() for s in (None, "a", "a", None, "b", "a")]
        assert answers == [49, 49, 64, 49, 49, 81]
        assert len(model.plan.stages) == 2


@pytest.mark.parametrize("backend", ["litert", "reference"])
def test_a_table_that_one_request_fills_is_not_there_for_the_next(tmp_path, backend):
    layers = [
        tflite_layer("HASHTABLE", "", "t", "HashtableOptions", table_id=1, key_dtype=4, value_dtype=5),
        tflite_layer("HASHTABLE_IMPORT", "t key x", "", "HashtableImportOptions"),
        tflite_layer("HASHTABLE_FIND", "t key x", "y", "HashtableFindOptions"),
    ]
    tensors = {name: TensorInfo(name, np.dtype(object), (1,)) for name in "xy"}
    tensors["t"] = TensorInfo("t", None, (1,), details={"type": 13})
    path = tflite_file(tmp_path, tflite_graph("x", "y", layers, tensors, key=np.int64([7])))
    with dinfer.load(path, backends=backend) as model:
        assert [model.run({"x": [word]})["y"].item() for word in ("mine", "yours")] == [b"mine", b"yours"]


@pytest.mark.parametrize("name", ["kv_cache_toy_f32.tflite", "lyra_quantizer_f32.tflite"])
@pytest.mark.parametrize("place", [0, 1])
def test_each_signature_runs_under_its_own_names(name, place):
    signature = corpus.entry(name)["signatures"][place]
    runner = litert_interpreter(corpus.path(name)).get_signature_runner(signature)
    with dinfer.load(corpus.path(name), signature=signature, stages=3, threads=1) as model:
        by_tensor = corpus.random_inputs(name, model.inputs)
        inputs = {alias: by_tensor[detail["name"]] for alias, detail in runner.get_input_details().items()}
        expected = runner(**inputs)
        assert_identical(model.run(inputs, outputs=list(expected)), list(expected.values()))


def test_a_wrong_signature_lists_the_real_ones():
    with pytest.raises(dinfer.Error, match="no signature 'encoder'; it has 'decode', 'encode'"):
        dinfer.load(corpus.path("lyra_quantizer_f32.tflite"), signature="encoder")


def test_unnamed_tensors_get_names():
    with dinfer.load(corpus.path("tflm_keyword_svdf_int8.tflite")) as model:
        assert [info.name for info in model.inputs + model.outputs] == ["input_0", "output_0"]
