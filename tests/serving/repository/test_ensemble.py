"""An ensemble's config, and its checks against the models of its steps."""

import pytest

import dinfer
from dinfer.serving.repository import Folder
from dinfer.serving.repository.dependencies import with_steps
from dinfer.serving.repository.ensemble import Interface, Port, check_ensemble
from dinfer.serving.repository.stated_contract import stated_contract
from tests.support.pipelines import add_ensemble, ensemble, step
from tests.support.repositories import put
from tests.support.triton import listed

TENSORS = listed("input", "x", [3]) + listed("output", "y", [3])


def model(shape=(3,), most=0, datatype="FP32", decoupled=False, **more):
    """From `x` to `y`. Each of `more` is a further input, and says whether that is optional."""

    def port(name, optional=False):
        return Port(name, datatype, (None,) * bool(most) + shape, bool(most), optional)

    inputs = {"x": port("x")} | {name: port(name, optional) for name, optional in more.items()}
    return Interface(inputs, {"y": port("y"), "z": port("z")}, most, decoupled, False)


MODELS = {
    "plain": model(),
    "free": model((None,)),
    "four": model((4,)),
    "rows": model((None, 3)),
    "batched": model(most=4),
    "whole": model(datatype="INT32"),
    "two": model(w=False),
    "either": model(w=True),
    "many": model(decoupled=True),
    "deep": model()._replace(depth=8),
    "absent": "that is not loaded",
}


def entry_of(folder):
    repository = Folder(folder)
    repository.scan()
    return repository.entry("e")


def check(folder, tensors, steps):
    add_ensemble(folder, "e", ensemble(tensors, *(step(*each.split("|")) for each in steps)))
    found = entry_of(folder).configuration
    contract, models = stated_contract(found.listing, found.stated), [MODELS[x.model] for x in found.steps]
    return check_ensemble(contract, found.listing.max_batch_size, found.steps, models)


@pytest.mark.parametrize(
    ("tensors", "steps"),
    [
        (TENSORS, ["plain|x=t|y", "free|x|y=t"]),
        (TENSORS, ["batched|x|y=t", "plain|x=t|y"]),
        (TENSORS, ["batched|x|y=t", "rows|x=t|y=u", "batched|x=u|y"]),
        (TENSORS + "max_batch_size: 4", ["plain|x|y=t", "batched|x=t|y"]),
        (TENSORS + "max_batch_size: 9", ["rows|x|y"]),
        (TENSORS, ["plain|x|y=a z=b", "two|x=a w=b|y"]),
        (TENSORS, ["two|x w=x|y"]),
        (TENSORS, ["either|x|y"]),
        (TENSORS, ["many|x|y=a", "plain|x=a|y=b", "many|x=b|y"]),
        (listed("input", "x", [1, 3], "reshape { shape: 3 }") + listed("output", "y", [-1]), ["plain|x|y"]),
    ],
)
def test_steps_that_fit(tmp_path, tensors, steps):
    assert check(tmp_path, tensors, steps) == [MODELS[each.partition("|")[0]] for each in steps]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["plain|x|y=t", "absent|x=t|y"], r"step 2 \('absent'\) needs its model, but that is not loaded"),
        (["two|x w=b|y=a", "plain|x=a|y z=b"], r"cycle, from step . .* to step . .* to step"),
        (["two|x w=y|y"], r"cycle, from step 1 \('two'\) to step 1"),
        (["plain|x=typo|y"], r"step 1 \('plain'\) reads 'typo'"),
        (["plain|x|y=t"], "no step writes the output 'y'"),
        (["plain|x|y", "free|x|y"], r"'y' is written twice, by step 1 \('plain'\) and by step 2 \('free'\)"),
        (["plain|x|y z=y"], "'y' is written twice"),
        (["plain|x|y z=x"], r"step 1 \('plain'\) writes 'x', which is an input"),
        (["plain|x q=x|y"], r"step 1 \('plain'\) maps the input 'q'"),
        (["plain|x|q=y"], r"step 1 \('plain'\) maps the output 'q'"),
        (["two|x|y"], r"step 1 \('two'\) maps nothing to its model's input 'w'"),
        (["whole|x|y"], r"takes 'x' as FP32 \[3\], but step 1 \('whole'\) takes it as INT32"),
        (["free|x|y=t", "four|x=t|y"], r"step 2 .* gives 'y' as FP32 \[4\], but the ensemble gives it as"),
        (["deep|x|y"], r"step 1 \('deep'\) makes ensembles nest more than 8 deep"),
        (["plain|x|y=t", "four|x=t|y=u", "free|x=u|y"], r"step 1 .* \[3\], but step 2 .* FP32 \[4\]"),
        (["rows|x|y=t", "batched|x=t|y"], r"the ensemble takes 'x' as FP32 \[3\], but step 1 \('rows'\)"),
        (["many|x|y=a", "many|x|y=b", "two|x=a w=b|y"], r"step 1 .* and step 2 .* are both decoupled"),
        (["plain||y"], "step 1 needs a model_name, an input_map and an output_map"),
    ],
)
def test_steps_that_do_not_fit_are_named(tmp_path, steps, message):
    with pytest.raises(dinfer.Error, match=message):
        check(tmp_path, TENSORS, steps)


def test_a_step_must_take_the_ensemble_s_largest_batch(tmp_path):
    with pytest.raises(
        dinfer.Error, match=r"max_batch_size is 5, but that of step 1 \('batched'\) is only 4"
    ):
        check(tmp_path, TENSORS + "max_batch_size: 5", ["batched|x|y"])


def test_its_versions_are_empty_folders_which_a_scan_notices(tmp_path):
    put(tmp_path, {"e/config.pbtxt": ensemble(TENSORS, step("plain", "x", "y", version=7))})
    entry, before = entry_of(tmp_path), Folder(tmp_path).scan()
    assert [version.number for version in entry.versions] == ["1"]
    assert entry.configuration.steps == (("plain", "7", {"x": "x"}, {"y": "y"}),)
    assert entry.configuration.notes == []
    (tmp_path / "e/3").mkdir()
    assert [version.number for version in entry_of(tmp_path).versions] == ["3"]
    assert Folder(tmp_path).scan() != before


def test_steps_come_before_their_ensembles_and_a_cycle_ends_the_walk():
    steps = {"a": "bc", "b": "cd", "c": "", "d": "a", "e": "c"}
    assert with_steps("a", steps.get) == list("cdba")
    assert with_steps([0], lambda n: [n + 1] * (n < 5000)) == list(range(5000, -1, -1))
