"""The layer tests catch a backend that is wrong."""

import sys
from importlib.metadata import EntryPoint
from typing import ClassVar

import numpy as np
import onnx
import pytest

from dinfer.backend import Workload, registry, write_model
from dinfer.testing import LayerTests
from dinfer.testing.layers.cases import CASES, FREE_CASES
from dinfer_workers.backends.reference import ReferenceBackend
from tests.support.engines import own_engine
from tests.support.processes import run


def case(name, among=CASES):
    return next(item for item in among if item.id == name)


class FaultyWorkload(Workload):
    def __init__(self, workload, fault):
        self.workload, self.fault, self.kept = workload, fault, None

    def run(self, inputs, outputs=None, state=None):
        ((name, result),) = self.workload.run(inputs).items()
        return {name: getattr(self, self.fault)(result, next(iter(inputs.values())))}

    def none(self, result, x):
        return result

    def slightly_off(self, result, x):
        return result * np.float32(1.001)

    def two_steps_off(self, result, x):
        return np.where(result < 100, result + 2, result)

    def true_is_255(self, result, x):
        return np.asarray(result.view(np.uint8) * 255).view(bool)

    def wider_type(self, result, x):
        return result.astype(np.float64)

    def extra_dimension(self, result, x):
        return result[None]

    def scalar(self, result, x):
        return result[()]

    def scribbles_on_input(self, result, x):
        x[...] = 0
        return result

    def needs_writable_input(self, result, x):
        x[...] = x
        return result

    def ignores_strides(self, result, x):
        return result if x.flags.c_contiguous else np.zeros_like(result)

    def reuses_its_buffer(self, result, x):
        self.kept = result if self.kept is None else self.kept
        self.kept[...] = result
        return self.kept

    def keeps_its_first_shape(self, result, x):
        self.kept = self.kept or result.shape
        return np.resize(result, self.kept)


class FaultyBackend(ReferenceBackend):
    defaults: ClassVar = {"fault": "none", "refuses": False}

    def support(self, subgraph):
        return {layer.name: "the device is off" for layer in subgraph.layers if self.options["refuses"]}

    def compile(self, subgraph):
        return FaultyWorkload(super().compile(subgraph), self.options["fault"])


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.setitem(sys.modules, "faulty_backend", sys.modules[__name__])
    entry = EntryPoint("faulty", "faulty_backend:FaultyBackend", "dinfer.backends")
    monkeypatch.setitem(registry.installed(), "faulty", entry)
    return lambda **options: type("Suite", (LayerTests,), {"backend": "faulty", "options": options})()


@pytest.mark.parametrize(
    ("fault", "name", "complaint"),
    [
        ("slightly_off", "onnx-conv2d-float32", "A result is wrong"),
        ("two_steps_off", "tflite-conv2d-int8", "A result is wrong"),
        ("two_steps_off", "tflite-add-int32", "A result is wrong"),
        ("true_is_255", "tflite-logical_or-bool", "A result is wrong"),
        ("wider_type", "onnx-relu-float32", "is float64"),
        ("extra_dimension", "onnx-relu-float32", r"\(1, 2, 3, 5\); expected"),
        ("scalar", "onnx-reduce_sum_all-float32", "not an array"),
        ("scribbles_on_input", "tflite-add-float32", "changed its input"),
        ("needs_writable_input", "tflite-add-float32", "read-only"),
        ("ignores_strides", "tflite-add-float32", "not contiguous"),
        ("reuses_its_buffer", "onnx-add-float32", "overwrote the result"),
    ],
)
def test_a_fault_is_caught(suite, fault, name, complaint):
    suite().test_layer(case(name))
    with pytest.raises((AssertionError, ValueError), match=complaint):
        suite(fault=fault).test_layer(case(name))


def test_a_workload_that_cannot_change_its_batch_is_caught(suite):
    stuck = suite(fault="keeps_its_first_shape")
    stuck.test_layer(case("onnx-relu-float32"))
    with pytest.raises(AssertionError, match=r"expected float32 \(1, 3, 5\)"):
        stuck.test_free_dimension(case("onnx-relu-float32", FREE_CASES))


def test_a_refusal_is_a_skip_but_refusing_everything_is_a_failure(suite):
    with pytest.raises(pytest.skip.Exception, match="faulty: the device is off"):
        suite(refuses=True).test_layer(case("onnx-add-float32"))
    with pytest.raises(pytest.fail.Exception, match=r"refused all \d+ layers: the device is off"):
        suite(refuses=True).test_some_layer_is_supported()


def test_the_reference_supports_every_case():
    """Its refusal would only be a skip, and so go unnoticed."""
    tests = type("Suite", (LayerTests,), {"backend": "reference"})()
    assert [item.id for item in CASES + FREE_CASES if tests._refusal(tests._plan(item))] == []


@pytest.mark.parametrize("dialect", ["onnx", "tflite"])
def test_a_backend_can_hand_its_subgraph_to_an_engine_as_a_file(tmp_path, dialect):
    tested = case(f"{dialect}-conv2d_padded-float32")
    (partition,) = type("Suite", (LayerTests,), {"backend": "reference"})()._plan(tested).partitions
    write_model(partition.subgraph, path := str(tmp_path / f"subgraph.{dialect}"))
    if dialect == "onnx":
        onnx.checker.check_model(path)
    tested.check(tested.request(0), own_engine(path, tested.request(0)))


def test_only_the_layer_tests_need_pytest():
    code = "import sys, dinfer, dinfer.testing; dinfer.Network, dinfer.load; print('pytest' in sys.modules)"
    assert run("-c", code, command=sys.executable).stdout == "False\n"
