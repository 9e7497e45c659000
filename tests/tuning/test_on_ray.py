import json

import dinfer
from tests.support.command import command
from tests.support.engines import assert_close, own_engine
from tests.tuning.scripted import chain_file, layout
from tests.tuning.test_real_runs import TWO_MOCKS, X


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
