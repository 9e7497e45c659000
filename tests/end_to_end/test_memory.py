"""No process holds all of a model's weights. benchmarks/memory.py does the same with 6 GB."""

import hashlib
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import dinfer
from dinfer.backend.registry import BackendChoice
from dinfer.ir.dialects.copies import Copies
from dinfer.ir.dialects.files import read_model
from dinfer.ir.graph import Weight, scratch
from dinfer.ir.graph.weight import RESIDENT_BYTES
from dinfer.runtime.wire.graphs import GraphDecoder, GraphEncoder
from tests.support.engines import assert_close
from tests.support.large_model import write_large_model
from tests.support.limited_serving import serve_limited
from tests.support.models import floats, tflite_graph, tflite_layer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB = 1 << 20


class Growth:
    """How far this process's resident memory has risen, at its peak and now."""

    def __init__(self):
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
        self._start = self._read("VmRSS")

    @property
    def peak(self):
        return self._read("VmHWM") - self._start

    @property
    def now(self):
        return self._read("VmRSS") - self._start

    def _read(self, key):
        return 1024 * int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0])


@pytest.fixture
def folder():
    """pytest would keep its own for some more runs."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def test_a_model_larger_than_any_process_is_served(ray_address, folder):
    size, limit = 512 * MIB, 400 * MIB
    answers = write_large_model(path := folder / "large.onnx", layers=size // (4 * MIB), width=1024)
    flags = ("--ray", ray_address, "--tune-seconds", 0)
    coordinator, workers = serve_limited(path, answers, "onnxruntime", 3, limit, "--stages", 3, *flags)
    assert len(workers) == 3
    assert max(process.peak_resident for process in (coordinator, *workers)) < limit


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_weights_may_lie_past_four_gigabytes(folder, suffix):
    answers = write_large_model(path := folder / f"far.{suffix}", layers=3, width=64, hole=5 << 30)
    with dinfer.load(path, stages=2) as model:
        assert_close([model.run({"x": x})["y"] for x, _ in answers], [y for _, y in answers])


@pytest.mark.parametrize(("backend", "suffix"), [("litert", "tflite"), ("openvino", "onnx")])
def test_an_engine_ends_up_with_one_copy_of_its_weights(folder, backend, suffix):
    size = 192 * MIB
    ((x, y),) = write_large_model(path := folder / f"m.{suffix}", size // (4 * MIB), 1024, requests=1)
    engine, graph = BackendChoice(backend, backend).create(), read_model(path)
    assert engine.support(graph) == {}  # which loads the engine's own code
    growth = Growth()
    workload = engine.compile(graph)
    assert_close(workload.run({"x": x}), [y])
    assert growth.now < 1.3 * size


@pytest.mark.parametrize("backend", ["litert", "openvino", "reference"])
def test_a_support_query_takes_no_memory_for_the_weights_that_it_lacks(backend):
    options = {"table": "FullyConnectedOptions"}
    layers = [tflite_layer("FULLY_CONNECTED", f"h{i} w{i}", f"h{i + 1}", **options) for i in range(200)]
    layers.append(tflite_layer("CUSTOM:Unknown", "h200", "y"))  # which makes LiteRT try the whole graph
    shapes = dict.fromkeys(("y", *(f"h{i}" for i in range(201))), (1, 1024))
    graph = tflite_graph("h0", "y", layers, shapes | {f"w{i}": (1024, 1024) for i in range(200)})
    graph.constants.update({f"w{i}": Weight(None, 0, 4 * MIB) for i in range(200)})
    engine = BackendChoice(backend, backend).create()
    growth = Growth()
    assert list(engine.support(GraphDecoder().graph(GraphEncoder(digests=False).graph(graph)))) == ["y"]
    assert growth.peak < 200 * MIB


def test_one_huge_weight_is_hashed_and_copied_in_pieces(folder):
    size = 4 * RESIDENT_BYTES
    with (path := folder / "weights").open("wb") as file:
        file.seek(size - 3)
        file.write(b"end")
    with path.open("rb") as file:
        expected = hashlib.file_digest(file, "sha256").hexdigest()
    growth, content = Growth(), Copies().of(path)
    path.write_bytes(b"")
    assert Weight(content, 0, size).digest == expected
    assert growth.peak < 1.5 * RESIDENT_BYTES


def test_weights_that_are_sent_side_by_side_are_all_released(folder):
    size, count = 8 * MIB, 32
    (path := folder / "weights").write_bytes(bytes(size) * count)
    content, growth = Copies().of(path), Growth()
    streams = [Weight(content, index * size, size).pieces() for index in range(count)]
    taken = [next(stream) for stream in streams]  # as threads do, each before any has read its piece
    for piece, stream in zip(taken, streams, strict=True):
        assert not np.frombuffer(piece, np.uint8).any()
        assert next(stream, None) is None
    assert growth.now < RESIDENT_BYTES


def test_computed_weights_spill_to_files():
    value, growth = floats(MIB + 1), Growth()
    weights = [Weight.computed(value + index) for index in range(100)]
    for index, weight in enumerate(weights):
        assert np.array_equal(np.frombuffer(weight.view(), np.float32), value + index)
    assert growth.peak < 3 * RESIDENT_BYTES < sum(weight.length for weight in weights) / 2


def test_large_temporary_files_avoid_a_tmpfs_or_warn(monkeypatch, caplog):
    if not scratch._is_memory("/dev/shm") or scratch._is_memory("/var/tmp"):
        pytest.skip("needs /dev/shm in memory and /var/tmp on disk")
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    monkeypatch.delenv("TMPDIR", raising=False)
    assert (scratch.scratch_root(MIB), scratch.scratch_root(1 << 30)) == ("/dev/shm", "/var/tmp")
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    with caplog.at_level(logging.WARNING):
        assert scratch.scratch_root(1 << 30) == "/dev/shm"
    assert "Set TMPDIR to a folder on disk" in caplog.text
