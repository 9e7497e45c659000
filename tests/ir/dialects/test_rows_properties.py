"""Whatever is proven to keep rows apart does so on its own engine."""

import os
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from dinfer.ir.dialects import get_dialect
from dinfer.ir.dialects.files import read_model
from tests.ir.dialects.random_rows import ROW_SHAPE, Onnx, Tflite, random_model
from tests.support.draw import Draw
from tests.support.engines import assert_close, invoke, litert_interpreter, onnxruntime_session, own_engine
from tests.support.layer_generators import GENERATORS
from tests.support.models import floats, tflite_file
from tests.support.single_op import weight

EFFORT = int(os.environ.get("DINFER_EFFORT", "1"))
DRAWS = 200 * EFFORT


def keeps_rows_apart(path):
    x = floats(6, *ROW_SHAPE)
    if path.suffix == ".onnx":
        session = onnxruntime_session(path)
        answers = [session.run(None, {"x": rows})[0] for rows in (x, x[:1], x[1:3], x[3:])]
    else:
        answers = [invoke(litert_interpreter(path, True), [rows])[0] for rows in (x, x[:1], x[1:3], x[3:])]
    whole, *parts = answers
    if {part.shape[1:] for part in parts} != {whole.shape[1:]}:
        return False
    return np.allclose(whole, np.concatenate(parts), rtol=0, atol=1e-4 * np.abs(whole).max())


@pytest.mark.parametrize("writer", [Onnx, Tflite])
def test_random_models(writer, tmp_path):
    verdicts = Counter()
    for seed in range(DRAWS):
        path = random_model(random.Random(seed), writer, tmp_path)
        graph = read_model(path)
        proven = not get_dialect(graph.dialect).row_independence(graph).problem
        apart = keeps_rows_apart(path)
        assert apart or not proven, f"seed {seed}"
        verdicts[proven, apart] += 1
    assert verdicts[False, False] > DRAWS / 4
    assert verdicts[True, True] > 3 * verdicts[False, True]


def with_free_batch(op):
    """The inputs that are as long as the first get a free first dimension. The rest become constants."""
    first = next(iter(op.feeds.values()), np.empty(()))
    rows = {
        name: value for name, value in op.feeds.items() if value.ndim and value.shape[:1] == first.shape[:1]
    }
    tensors = dict(op.graph.tensors)
    for name, value in rows.items():
        tensors[name] = replace(
            tensors[name], shape=(None, *value.shape[1:]), details={"stored_shape": value.shape}
        )
    constants = {name: weight(value) for name, value in op.feeds.items() if name not in rows}
    return replace(
        op.graph, inputs=tuple(rows), tensors=tensors, constants=op.graph.constants | constants
    ), rows


def test_every_tflite_operator(tmp_path):
    proven = set()
    for seed, generator in enumerate(
        [each for each in GENERATORS if each.dtype in ("float32", "bool")] * 8 * EFFORT
    ):
        op = generator.make(Draw(np.random.default_rng(seed), generator.dtype, False), generator.op)
        graph, rows = with_free_batch(op)
        count = max(map(len, rows.values()), default=0)
        if count < 2 or get_dialect("tflite").row_independence(graph).problem:
            continue
        path = tflite_file(tmp_path, graph)
        alone = [
            own_engine(path, {name: x[n : n + 1] for name, x in rows.items()}, True) for n in range(count)
        ]
        try:
            assert_close(
                own_engine(path, rows, True), [np.concatenate(parts) for parts in zip(*alone, strict=True)]
            )
        except AssertionError as error:
            error.add_note(f"seed {seed}: {generator.op} {graph.layers[0].attributes}")
            raise
        proven.add(generator.op)
    assert len(proven) > 70
