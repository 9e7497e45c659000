"""Runs TFLite graphs on the onnxruntime backend, and judges them by LiteRT's reference kernels."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from dinfer.compiler.lowering import lower
from dinfer.ir.dialects import write_model
from dinfer.ir.dialects.files import read_model
from dinfer.ir.dialects.onnx.writer import to_model
from dinfer_workers.backends.onnxruntime.backend import OnnxRuntimeBackend
from tests.support.engines import assert_close, invoke, litert_interpreter

BACKEND = OnnxRuntimeBackend()
HYBRID_SHARE = 0.024


def assert_agrees(graph, actual, expected, steps=1, share_of_peak=1e-4):
    """Quantized results within some steps, floats up to rounding, and the rest equal."""
    for name, got, want in zip(graph.outputs, actual, expected, strict=True):
        if graph.tensors[name].quantization:
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            assert np.abs(got.astype(int) - want).max(initial=0) <= steps
        else:
            assert_close([got], [want], share_of_peak)


def assert_valid(lowered):
    onnx.checker.check_model(to_model(lowered), full_check=True)


def check(graph, requests, free=(), reference_kernels=True, with_checker=True, **bounds):
    """The requests form one sequence. `free` has the axes that only a request tells, by input."""
    with tempfile.TemporaryDirectory() as folder:
        write_model(graph, path := Path(folder, "model.tflite"))
        interpreter = litert_interpreter(path, reference_kernels)
        expected = [invoke(interpreter, feeds.values()) for feeds in requests]
        graph = with_free_axes(read_model(path), dict(free))
    assert BACKEND.support(graph) == {}
    if with_checker:
        assert_valid(lower(graph, "onnx"))
    workload, state = BACKEND.compile(graph), {}
    for feeds, outputs in zip(requests, expected, strict=True):
        assert_agrees(graph, workload.run(feeds, state=state).values(), outputs, **bounds)


def with_free_axes(graph, free):
    tensors = dict(graph.tensors)
    for name, axes in free.items():
        shape = tuple(None if axis in axes else size for axis, size in enumerate(tensors[name].shape))
        tensors[name] = replace(tensors[name], shape=shape)
    return replace(graph, tensors=tensors)
