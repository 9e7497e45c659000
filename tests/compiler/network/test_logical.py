"""A boolean is a byte: any but 0 is true, and results are exactly 0 or 1."""

import numpy as np
import pytest

import dinfer
from tests.support.processes import running

# The operands, then the results by method.
TABLE = [
    ([[1, 0, 0, 1]], {"not": [0, 1, 1, 0]}),
    ([[1, 11, 111, 0]], {"not": [0, 0, 0, 1]}),
    ([[1, 0, 0, 1], [1, 0, 1, 0]], {"and": [1, 0, 0, 0], "or": [1, 0, 1, 1]}),
    ([[1, 11, 111, 0], [0, 111, 111, 0]], {"and": [0, 1, 1, 0], "or": [1, 1, 1, 0]}),
    ([[1, 0, 0, 1], [1]], {"and": [1, 0, 0, 1], "or": [1, 1, 1, 1]}),
    ([[1], [1, 0, 0, 1]], {"and": [1, 0, 0, 1], "or": [1, 1, 1, 1]}),
    ([[1, 0, 0, 1], [0]], {"and": [0, 0, 0, 0], "or": [1, 0, 0, 1]}),
    ([[2, 4, 128, 0], [1, 2, 64, 2]], {"and": [1, 1, 1, 0], "or": [1, 1, 1, 1]}),  # no bit in common
]


def whole_table(dialect, hint=None):
    """Each case, with every choice of which operands are constants."""
    net, inputs, expected = dinfer.Network(dialect), {}, {}
    for row, (operands, results) in enumerate(TABLE):
        arrays = [np.uint8(values).reshape(1, 1, 1, -1).view(bool) for values in operands]
        inputs |= {f"in {row} {place}": array for place, array in enumerate(arrays)}
        forms = [
            (net.input(f"in {row} {place}", array.shape, bool), net.constant(array))
            for place, array in enumerate(arrays)
        ]
        for choice in np.ndindex(*[2] * len(arrays)):
            for method, values in results.items():
                tensors = (form[which] for form, which in zip(forms, choice, strict=True))
                name = f"{method} {row} {choice}"
                net.output(getattr(net, f"logical_{method}")(*tensors, name=name, hint=hint))
                expected[name] = [[[values]]]
    return net, inputs, expected


def as_bytes(results):
    assert {result.dtype for result in results.values()} == {np.dtype(bool)}
    return {name: result.view(np.uint8).tolist() for name, result in results.items()}


@pytest.mark.parametrize(
    ("dialect", "backend"),
    [("onnx", "onnxruntime"), ("onnx", "reference"), ("tflite", "litert"), ("tflite", "reference")],
)
def test_in_process(dialect, backend):
    net, inputs, expected = whole_table(dialect)
    with dinfer.load(net, backends=backend) as model:
        assert as_bytes(model.run(inputs)) == expected


@pytest.mark.parametrize(("dialect", "engine"), [("onnx", "onnxruntime"), ("tflite", "litert")])
def test_on_a_remote_worker(ray_address, dialect, engine):
    net, inputs, expected = whole_table(dialect, hint="board")
    # One result goes on to a second backend, so that booleans also pass from worker to worker.
    odd = net.logical_not(net.input("odd", [4], bool), hint="board")
    net.output(net.logical_or(odd, np.uint8([0, 11, 0, 0]).view(bool)), "passed on")
    inputs["odd"], expected["passed on"] = np.uint8([1, 11, 111, 0]).view(bool), [0, 1, 0, 1]
    command = "worker", "-c", f"board={engine}", "--listen", "127.0.0.1:0"
    with (
        running(*command, env={"DINFER_SHARED_MEMORY": ""}) as worker,
        dinfer.serve(
            net, backends="reference,board", remote=worker.address, replicas=1, keep_slivers=True
        ) as server,
        dinfer.Client(server.address) as client,
    ):
        layers = {part.backend: len(part.subgraph.layers) for part in server.plans["network"].partitions}
        assert layers["board"] > len(TABLE) > layers["reference"]
        assert as_bytes(client.infer("network", inputs)) == expected
