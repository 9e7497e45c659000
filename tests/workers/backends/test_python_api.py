"""The parts of the python backend that need no server."""

import json
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import serialize_byte_tensor

from dinfer.backend.registry import BackendChoice
from dinfer.compiler.planner.lineup import line_up
from dinfer.errors import BackendError, Error, ModelError
from dinfer.ir.dialects.python import program_graph
from dinfer.ir.graph import Graph
from dinfer.runtime.program import Schedule
from dinfer.runtime.settings import WorkerSettings
from dinfer.runtime.wire.generated.control_pb2 import StatusReply
from dinfer.runtime.wire.generated.workload_pb2 import ModelMetric
from dinfer.runtime.wiring import wire_alone
from dinfer.serving.coordinator.worker_client import WorkerClient
from dinfer.serving.gateway.monitoring.model_metrics import ModelMetrics
from dinfer_workers.backends.python import api
from dinfer_workers.backends.python.api.metrics import read_all
from dinfer_workers.backends.python.api.tensors import arrays_of
from dinfer_workers.backends.python.folder import ModelFolder
from dinfer_workers.backends.python.scheduling import idle_inputs, schedule_of
from dinfer_workers.worker import Worker
from tests.support.processes import wait_until


def graph_of(folder, script=""):
    (folder / "model.py").write_text(script)
    return program_graph({"1/model.py": folder / "model.py"}, "1/model.py", "m", "1", {})


class TestTensors:
    @pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, np.float32, ml_dtypes.bfloat16])
    def test_dlpack_keeps_values_and_type(self, dtype):
        array = np.arange(6).reshape(2, 3).astype(dtype)
        for source in (api.Tensor("a", array).to_dlpack(), api.Tensor("a", array)):
            back = api.Tensor.from_dlpack("b", source).as_numpy()
            assert (back.dtype, back.tolist(), back.flags.writeable) == (array.dtype, array.tolist(), True)

    def test_numpy_reads_one_without_a_copy(self):
        array = np.ones(3)
        assert np.shares_memory(np.from_dlpack(api.Tensor("a", array)), array)

    def test_a_capsule_serves_once(self):
        api.Tensor.from_dlpack("a", capsule := np.ones(3).__dlpack__())
        with pytest.raises(api.TritonModelException, match="has not been used"):
            api.Tensor.from_dlpack("a", capsule)

    def test_objects_are_sent_as_their_text_was_at_first(self):
        array = np.array([["é", 1, b"\0\xff\0"]], object)
        tensor, expected = api.Tensor("a", array), serialize_byte_tensor(array).item()
        assert api.serialize_byte_tensor(array) == expected
        array[0, 0] = "later"
        assert arrays_of([tensor])["a"].tolist() == [api.deserialize_bytes_tensor(expected).tolist()]

    @pytest.mark.parametrize("dtype", ["U1", ">f4", complex])
    def test_a_type_that_the_protocol_lacks_is_refused(self, dtype):
        with pytest.raises(api.TritonModelException, match="'a' cannot have the type"):
            api.Tensor("a", np.zeros(1, dtype))


class TestConfig:
    def test_it_can_be_added_to_but_not_contradicted(self):
        stated = {"max_batch_size": 4, "input": [{"name": "x", "data_type": "TYPE_INVALID", "dims": [2]}]}
        config = api.ModelConfig(json.dumps(stated | {"sequence_batching": {}}))
        config.add_input(x := {"name": "x", "data_type": "TYPE_FP32", "dims": [2]})
        assert config.as_dict()["input"] == [x]
        for change in (
            lambda: config.add_input(x | {"dims": [3]}),
            lambda: config.add_input(x | {"data_type": "TYPE_INT8"}),
            lambda: config.set_max_batch_size(2),
            config.set_dynamic_batching,
        ):
            with pytest.raises(ValueError, match="The configuration has"):
                change()
        with pytest.raises(ValueError, match="An output is given by"):
            config.add_output(x | {"optional": True})

    @pytest.mark.parametrize(
        ("scheduler", "expected"),
        [
            ({}, Schedule()),
            ({"dynamic_batching": {"max_queue_delay_microseconds": 500}}, Schedule(4, 0.0005)),
            ({"sequence_batching": {}}, Schedule(4, slots=4)),
            ({"sequence_batching": {}, "max_batch_size": 0}, Schedule(0, slots=1)),
            (
                {
                    "sequence_batching": {
                        "oldest": {"max_candidate_sequences": 9, "preferred_batch_size": [2]}
                    }
                },
                Schedule(4, preferred=(2,), slots=9),
            ),
        ],
    )
    def test_its_scheduler_makes_the_batches(self, scheduler, expected):
        assert schedule_of({"max_batch_size": 4} | scheduler) == expected

    def test_an_idle_slot_has_the_configs_own_false(self):
        controls = [{"name": "ready", "control": [{"fp32_false_true": [], "int32_false_true": [7, 8]}]}]
        like = {"x": np.ones((1, 2)), "text": np.array([b"a"], object), "ready": np.array([[8]])}
        idle = idle_inputs({"sequence_batching": {"control_input": controls}}, like)
        assert {name: idle[name].tolist() for name in idle} == {"x": [[0, 0]], "text": [b""], "ready": [[7]]}


class TestMetrics:
    @staticmethod
    def scrape(metrics, *instances):
        status = StatusReply()
        for series in instances:
            status.workers.add(reachable=True).info.metrics.extend(series)
        families = text_string_to_metric_families(metrics.exposition(status).decode())
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    @staticmethod
    def read(source):
        return [ModelMetric(**each | {"source": source}) for each in read_all()]

    def test_instances_share_a_series_which_outlasts_one_of_them(self):
        family, odd = api.MetricFamily, 'a"\\\n'
        counter = family("rows_total", "Rows\nseen", family.COUNTER).Metric({"model": odd})
        gauge = family("level", "", family.GAUGE).Metric()
        histogram = family("size", "", family.HISTOGRAM).Metric(buckets=[1, 2.5])
        counter.increment(2), gauge.set(9), histogram.observe(1)
        first = self.read("first")
        counter.increment(1), gauge.set(4), histogram.observe(3)
        second, metrics = self.read("second"), ModelMetrics()
        expected = {("rows_total", odd): 5, ("level",): 4, ("size_sum",): 5, ("size_count",): 3}
        expected |= {("size_bucket", "1"): 2, ("size_bucket", "2.5"): 2, ("size_bucket", "+Inf"): 3}
        for instances in ((first, second), (second,), (second,), (first, second)):
            assert self.scrape(metrics, *instances) == expected
        assert self.scrape(metrics) == {}

    @pytest.mark.parametrize(("name", "label"), [("a b", "c"), ("dinfer_requests", "c"), ("a", "c\n")])
    def test_a_name_that_would_spoil_the_page_is_refused(self, name, label):
        with pytest.raises(api.TritonModelException, match="not a valid name"):
            api.MetricFamily(name, "", api.MetricFamily.GAUGE).Metric({label: ""})


class TestFiles:
    @pytest.mark.parametrize("location", ["../escaped", "1/../../escaped", "{folder}/escaped"])
    def test_none_is_written_outside_the_folder(self, tmp_path, monkeypatch, location):
        graph = graph_of(tmp_path)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        files = {location.format(folder=tmp_path): graph.constants["1/model.py"]}
        with pytest.raises(ModelError, match="Expected a path inside"):
            ModelFolder(replace(graph, constants=files))
        assert [path.name for path in tmp_path.iterdir()] == ["model.py"]

    def test_they_go_when_their_process_is_killed(self, tmp_path):
        script = (
            "import os, pathlib\n"
            "from dinfer.ir.dialects.python import program_graph\n"
            "from dinfer_workers.backends.python.folder import ModelFolder\n"
            "kept = ModelFolder(program_graph({'m.py': pathlib.Path(os.__file__)}, 'm.py', 'm', '1', {}))\n"
            "print(kept.model.folder, *os.listdir(kept.model.folder), flush=True)\n"
            "os.kill(os.getpid(), 9)"
        )
        ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        folder, file = ended.stdout.split()
        assert (ended.returncode, file) == (-signal.SIGKILL, "m.py")
        wait_until(lambda: not Path(folder).parent.parent.exists())


class TestWhereCodeRuns:
    def test_not_on_another_backends_worker_nor_as_its_fallback(self, tmp_path):
        _, spec = wire_alone(graph_of(tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w')"), "m")
        spec = replace(spec, fallbacks=(BackendChoice("python", "python"),))
        with (
            closing(Worker(BackendChoice("mock", "mock"), "127.0.0.1", 0, "t", WorkerSettings())) as worker,
            closing(WorkerClient(worker.address, "t", True)) as client,
            pytest.raises(Error, match="Only one started with `-c python` runs code"),
        ):
            client.load(spec, 1)
        assert not (tmp_path / "ran").exists()

    @pytest.mark.parametrize("options", [{}, {"environment": "other"}])
    def test_not_on_a_backend_that_no_worker_has_made(self, tmp_path, monkeypatch, options):
        monkeypatch.setenv("DINFER_PYTHON_OTHER", sys.executable)
        backend, graph = BackendChoice("python", "python", options).create(), graph_of(tmp_path)
        assert backend.support(graph).keys() == {"m"}
        with pytest.raises(BackendError, match="on a worker started for it"):
            backend.compile(graph)

    @pytest.mark.parametrize("names", [None, "auto"])
    @pytest.mark.parametrize("remote", [(), ["python"]])
    def test_no_line_up_has_it_unasked(self, names, remote):
        lineup = line_up(Graph("onnx", "g", (), (), (), {}), names, None, remote)
        assert "python" not in [choice.kind for choice in lineup.choices]
