import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tritonclient.grpc as triton

import dinfer
from tests.measure.tuning.scripted import chain_file, layout
from tests.measure.tuning.test_real_runs import TWO_MOCKS, X
from tests.support.command import command
from tests.support.engines import assert_close, own_engine
from tests.support.models import floats, onnx_file
from tests.support.triton import tensors


def test_a_plan_is_tuned_on_ray_and_a_saved_one_is_served_from_a_folder(ray_address, tmp_path):
    chain = chain_file(tmp_path, ["Sin"] * 3)
    with (
        dinfer.serve(chain, replicas=1, tune_seconds=200, **TWO_MOCKS) as server,
        dinfer.Client(server.address) as client,
    ):
        assert layout(server.plans["model"]) == "fast:012"
        assert_close(client.infer("model", X), own_engine(chain, X))
        assert [worker["backend"] for worker in client.status()["workers"]] == ["fast"]

    (folder := tmp_path / "models").mkdir()
    for name in ("saved", "pinned"):
        chain_file(folder, ["Sin"] * 3, name=name)
    assert command(f"plan {chain} --pin t2=reference --replicas 1 --out {folder / 'a.json'}").status == 0
    (folder / "saved.dinfer.yaml").write_text("plan: a.json")
    own = {
        "pins": {"t0": "reference"},
        "goal": "latency",
        "tune_seconds": 200,
        "max_partitions": 2,
        "worker_memory": 2**30,
    }
    (folder / "pinned.dinfer.yaml").write_text(json.dumps(own))
    with dinfer.serve(folder, replicas=1) as server, dinfer.Client(server.address) as client:
        assert layout(server.plans["saved"]) == "onnxruntime:01 reference:2"
        assert layout(server.plans["pinned"]) == "reference:0 onnxruntime:12"
        assert server.plans["pinned"].findings.goal == "latency"
        for name in ("saved", "pinned"):
            assert_close(client.infer(name, X), own_engine(chain, X))


def test_auto_batches_and_clients_see_no_sign_of_it(ray_address, tmp_path):
    text = "(float[n, 4] x) => (float[n] y) { y = ReduceSum<keepdims = 0>(x, last) }"
    for name in ("chosen", "off", "saved"):
        path = onnx_file(tmp_path, text, name=name, last=np.int64([-1]))
    (tmp_path / "chosen.dinfer.yaml").write_text(
        "backends: auto,mock\noptions: {mock.ops: all, mock.layer_ms: 10}"
    )
    flags = f"-c auto,mock -O mock.ops=all -O mock.layer_ms=10 --tune-seconds 200 --out {tmp_path / 'a.json'}"
    saved = command(f"plan {path} {flags} --replicas 1 --json").json["tuning"]["max_batch"]
    (tmp_path / "saved.dinfer.yaml").write_text("plan: a.json")
    onnx_file(tmp_path, text, name="plain", last=np.int64([-1]))
    (tmp_path / "off.dinfer.yaml").write_text("plan: a.json\nmax_batch: 1")
    with (
        dinfer.serve(tmp_path, replicas=1, tune_seconds=200) as server,
        dinfer.Client(server.address) as client,
        triton.InferenceServerClient(server.address) as theirs,
        ThreadPoolExecutor(16) as pool,
    ):
        chosen = server.plans["chosen"].findings.batch_rows
        sizes = {model["name"]: model["max_batch"] for model in client.status()["models"]}
        assert sizes == {"chosen": chosen, "saved": saved, "off": 0, "plain": 0}
        assert min(chosen, saved) > 1

        def seen(name):
            config, metadata = theirs.get_model_config(name).config, theirs.get_model_metadata(name)
            config.name = metadata.name = ""
            top = [triton.InferRequestedOutput("y", class_count=2)]
            x = np.arange(12, dtype=np.float32).reshape(3, 4)
            return config, metadata, theirs.infer(name, tensors({"x": x}), outputs=top).as_numpy("y").tolist()

        assert seen("chosen") == seen("plain")
        requests = [{"x": floats(rows, 4) + n} for n, rows in enumerate([1] * 48 + [100])]
        for inputs, got in zip(
            requests, pool.map(lambda x: client.infer("chosen", x), requests), strict=True
        ):
            assert_close(got, own_engine(path, inputs))
        runs = theirs.get_inference_statistics("chosen").model_stats[0].batch_stats
        assert sum(each.compute_infer.count for each in runs) < 40
        assert max(each.batch_size for each in runs) == 100  # a client's own batch is not split
