"""Plans for decoders: where the cuts fall, what crosses them, and what the cache takes."""

import re

import numpy as np
import pytest

from dinfer.backend import Device
from dinfer.ir.dialects.files import read_model
from dinfer.loading import load_hosts
from dinfer.runtime.load_settings import LoadSettings
from dinfer.serving.generation.local import open_decoder
from dinfer.serving.generation.reading import read_decoder
from dinfer_workers.backends.onnxruntime.backend import OnnxRuntimeBackend
from tests.support import decoders
from tests.support.command import command
from tests.support.decoders import HEAD, HIDDEN, KINDS, KV_HEADS

TOKEN_BYTES = 6 * 2 * KV_HEADS * HEAD * 4


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return {kind: decoders.export(tmp_path_factory.mktemp(kind), kind, context=8192) for kind in KINDS}


def plan_of(folder, **options):
    file, settings = folder / "model.onnx", LoadSettings().overridden(options)
    plan, hosts = load_hosts(read_decoder(file, read_model(file), settings)[0], "model", settings)
    hosts.close()
    return plan


def blocks_of(plan):
    return [len(partition.subgraph.state) // 2 for partition in plan.partitions]


@pytest.mark.parametrize("kind", KINDS)
def test_cuts_fall_between_blocks_and_only_hidden_states_cross(exported, kind):
    plan = plan_of(exported[kind], stages=3)
    assert blocks_of(plan) == [2, 2, 2]
    for index, partition in enumerate(plan.partitions[1:], 1):
        # genai's export has the residual beside its normalized copy.
        assert [plan.typical_bytes[x.name] for x in partition.copies] == [4 * HIDDEN] * (
            1 + (kind == "genai")
        )
        assert {copy.attributes["source"] for copy in partition.copies} == {index - 1}
        products = (x.name for x in partition.subgraph.layers if "MatMul" in x.op)
        assert {int(n) for name in products for n in re.findall(r"layers\.(\d)", name)} == {
            2 * index,
            2 * index + 1,
        }


@pytest.mark.parametrize(
    ("kind", "options"), [("genai", {}), ("merged", {}), ("optimum", {"dynamic_quantization": True})]
)
def test_the_vocabulary_is_scored_for_the_last_token_only(tmp_path, kind, options):
    graph = plan_of(decoders.export(tmp_path, kind, blocks=1, **options)).graph
    (product,) = (layer for layer in graph.layers if layer.name.startswith("/lm_head/MatMul"))
    assert graph.producers[product.inputs[0]].op == "onnx.Slice"


def test_the_vocabularys_product_counts_and_the_embedding_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "VOCABULARY", 20000)
    assert blocks_of(plan_of(decoders.export(tmp_path, inner=1024), stages=2)) == [4, 2]


@pytest.mark.parametrize("kind", ["genai", "optimum"])
def test_the_plan_shows_the_cache_of_every_gateway(exported, kind):
    line = f"plan {exported[kind]} --generate --stages 2 --max-streams 3 --gateways 2"
    plan = command(f"{line} --json").json
    assert plan["generation"] == {"max_context": 4096, "max_streams": 3, "in_place": kind == "genai"}
    assert [stage["cache_bytes"] for stage in plan["stages"]] == [TOKEN_BYTES // 2 * 4096 * 3 * 2] * 2
    scores_of_a_piece = decoders.HEADS * 64 * 4096 * 4
    for stage in plan["stages"]:
        held = stage["cache_bytes"] * (1 if kind == "genai" else 1.5)
        assert held + scores_of_a_piece < stage["memory_bytes"] < 3 * held
    assert "3 streams of 4,096 tokens" in command(line).out


def test_a_backend_that_cannot_write_in_place_has_room_for_the_cache_twice(exported, monkeypatch):
    line = f"plan {exported['genai']} --generate --json"
    (usual,) = command(line).json["stages"]
    monkeypatch.setattr(OnnxRuntimeBackend, "device", lambda _: Device("gpu"))
    plan = command(line).json
    assert plan["stages"][0]["memory_bytes"] == usual["memory_bytes"] + usual["cache_bytes"]
    assert not plan["generation"]["in_place"]


def test_worker_memory_counts_the_cache(exported):
    def stages(flags):
        return command(f"plan {exported['genai']} --generate --worker-memory 40MiB --json {flags}")

    assert len(stages("--max-context 1000").json["stages"]) == 1
    assert [stage["cache_bytes"] for stage in stages("").json["stages"]] == [TOKEN_BYTES * 4096 * 8 // 3] * 3
    assert "--max-context or --max-streams" in stages("--max-streams 100").err


def test_each_stage_has_one_replica_with_all_the_cores(exported, monkeypatch):
    monkeypatch.setattr("dinfer.serving.runner.available_cores", lambda: 6)
    for flags, expected in ("", (1, 6)), ("--replicas 2", (2, 3)), ("--threads 2", (1, 2)):
        stages = command(f"plan {exported['genai']} --generate --stages 3 --json {flags}").json["stages"]
        assert [(stage["replicas"], stage["threads"]) for stage in stages] == [expected] * 3


@pytest.mark.parametrize("kind", ["genai", "optimum"])
def test_a_goal_times_the_blocks(tmp_path, kind):
    plan = plan_of(decoders.export(tmp_path, kind, blocks=3), stages=2, goal="throughput", tune_seconds=60)
    assert all(stage.seconds for stage in plan.stages), plan.notes
    assert {plan.typical_bytes[copy.name] for copy in plan.partitions[1].copies} == {4 * HIDDEN}


def test_a_saved_plan_serves_any_context_but_only_its_own_purpose(exported, tmp_path):
    model, saved, plain = exported["genai"] / "model.onnx", tmp_path / "saved.json", tmp_path / "plain.json"
    made = command(f"plan {model} --generate --stages 3 --out {saved} --json").json
    again = command(f"plan {model} --generate --plan {saved} --max-context 1024 --json").json
    assert again["partitions"] == made["partitions"]
    assert [4 * stage["cache_bytes"] for stage in again["stages"]] == [
        x["cache_bytes"] for x in made["stages"]
    ]
    with open_decoder(model, LoadSettings(), saved) as (_, _, generation):
        assert generation.abilities.joins
    assert "saved.json was made with --generate" in command(f"plan {model} --plan {saved}").err
    assert command(f"plan {model} --tune-seconds 0 --out {plain}").status == 0
    assert "plain.json was made without --generate" in command(f"plan {model} --generate --plan {plain}").err


def test_a_float16_cache_takes_half(tmp_path):
    (stage,) = plan_of(decoders.export(tmp_path, dtype=np.float16)).stages
    assert stage.cache_bytes == TOKEN_BYTES // 2 * 256 * 8
