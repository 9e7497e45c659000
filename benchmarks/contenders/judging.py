"""Whether a server's answers to a model's first samples are right. A judge gives the flaw, or nothing."""

from collections.abc import Callable, Sequence

import numpy as np

from contenders.engine import Tensors, open_litert
from contenders.models import Model

Judge = Callable[[Model, Sequence[Tensors]], str]

_SHARE_OF_PEAK = 1e-4
_LARGEST_FACTOR, _RMSE_FACTOR = 2.0, 1.5  # what `-c auto` promises


def against_the_engine(model: Model, answers: Sequence[Tensors]) -> str:
    return _wrong_form(model, answers) or _wrong_values(model, answers)


def allowing_another_engine(model: Model, answers: Sequence[Tensors]) -> str:
    """On a whole integer model, two right engines can be 20 steps apart.

    So it must then be about as close to LiteRT's reference kernels as LiteRT's own fast ones are.
    """
    if flaw := _wrong_form(model, answers):
        return flaw
    flaw = _wrong_values(model, answers)
    is_integer = all(array.dtype.kind != "f" for array in model.answers[0].values())
    if not (flaw and is_integer and model.path.suffix == ".tflite"):
        return flaw
    truths = list(map(open_litert(str(model.path), reference_kernels=True), model.samples))
    for name in truths[0]:
        truth = np.array([each[name] for each in truths], float)
        theirs, own = (np.abs([each[name] for each in side] - truth) for side in (answers, model.answers))
        is_worse = theirs.max() > _LARGEST_FACTOR * own.max() or _rmse(theirs) > _RMSE_FACTOR * _rmse(own)
        if theirs.max() > 1 and is_worse:
            return (
                f"is up to {theirs.max():g} steps from LiteRT's reference in {name!r} of {model.name}, "
                f"with an RMSE of {_rmse(theirs):.2g}; the engine has {own.max():g} and {_rmse(own):.2g}"
            )
    return ""


def _wrong_form(model: Model, answers: Sequence[Tensors]) -> str:
    for answer in answers:
        for name, want in model.answers[0].items():
            got = answer.get(name)
            if got is None or (got.dtype, got.shape) != (want.dtype, want.shape):
                return f"gave no {want.dtype} {want.shape} for {name!r} of {model.name}"
    return ""


def _wrong_values(model: Model, answers: Sequence[Tensors]) -> str:
    for answer, expected in zip(answers, model.answers, strict=False):
        for name, want in expected.items():
            bound = _SHARE_OF_PEAK * np.abs(want).max() if want.dtype.kind == "f" else 0
            if not (error := np.abs(answer[name].astype(float) - want).max()) <= bound:
                return f"is {error:g} from the engine in {name!r} of {model.name}, over {bound:g}"
    return ""


def _rmse(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))
