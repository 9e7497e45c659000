import numpy as np
import pytest

from tests.measure.tuning.scripted import Script, ScriptedBench, chain_file, layout


def tune(path, npu=None, cores=4, **settings):
    """Also gives whether anything was run for it."""
    bench = ScriptedBench(cores, npu=npu or Script(0.1, errors={5: 0.01}))
    return bench.plan(path, **settings), bool(bench.opened)


@pytest.fixture
def chain(tmp_path):
    return chain_file(tmp_path, size="n")


def test_the_second_time_nothing_is_run(chain):
    (first, _), (second, ran) = tune(chain), tune(chain)
    assert (ran, first.findings.cached, second.findings.cached) == (False, False, True)
    assert (layout(second), second.stages, second.backends) == (layout(first), first.stages, first.backends)
    assert second.findings.candidates == first.findings.candidates


@pytest.mark.parametrize(
    "change",
    [
        {"shapes": {"x": [7]}},
        {"cores": 8},
        {"npu": Script(version="2")},
        {"npu": Script(addresses={"board:1": 1})},
        {"stages": 4},
        {"tuning": {"goal": "latency"}},
        {"tuning": {"tolerance": 0.5}},
        {"tuning": {"tune_seconds": 30}},
        {"tuning": {"samples": {"x": np.float32([1])}}},
        {"constraints": {"max_partitions": 1}},
    ],
    ids=str,
)
def test_whatever_could_change_the_result_tunes_again(chain, change):
    tune(chain)
    assert [tune(chain, **change)[1] for _ in range(2)] == [True, False]


def test_another_model_or_sample_tunes_again(chain, tmp_path):
    assert [tune(chain, tuning={"samples": {"x": [value]}})[1] for value in (1, 2, 1)] == [True, True, False]
    tune(chain)
    assert tune(chain_file(tmp_path, ["Exp", *["Sin"] * 7], "n"))[1]


@pytest.mark.parametrize("suffix", [".json", ".sha256"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"",
        lambda text: text[:-9],
        lambda text: text.replace(b"t5", b"t4") + b" ",
        lambda _: b"\xff" * 99,
    ],
)
def test_a_damaged_entry_is_ignored_and_replaced(chain, cache, suffix, damage):
    first, _ = tune(chain)
    (path,) = cache.glob(f"*{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    second, ran = tune(chain)
    assert (ran, layout(second), tune(chain)[1]) == (True, layout(first), False)


def test_a_folder_that_cannot_be_written_only_costs_a_tuning(chain, cache):
    cache.parent.write_text("a file where the folder should be")
    assert [tune(chain)[1] for _ in range(2)] == [True, True]


def test_a_layer_that_its_backend_has_since_refused_tunes_again(chain):
    tune(chain, Script(0.1))
    assert layout(tune(chain, Script(0.1, refuses=[7]))[0]) == "npu:0123456 onnxruntime:7"


def test_old_entries_are_dropped_and_other_files_are_not(chain, cache, monkeypatch):
    monkeypatch.setattr("dinfer.measure.tuning.cache._MOST_KEPT", 2)
    cache.mkdir(parents=True)
    (cache / "mine.json").touch()
    for size in range(1, 5):
        tune(chain, shapes={"x": [size]})
    assert (len(list(cache.iterdir())), (cache / "mine.json").exists()) == (5, True)
