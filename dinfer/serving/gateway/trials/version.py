"""Decides whether a version that has loaded may take requests, and warms each of its replicas."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import ml_dtypes
import numpy as np

from dinfer import _core, timers
from dinfer.errors import (
    DeadlineError,
    Error,
    InputError,
    ModelError,
    TooLargeError,
    UnavailableError,
    brief,
    from_code,
)
from dinfer.ir.graph import Shape
from dinfer.serving.gateway.catalogue import Offer
from dinfer.serving.gateway.models import Models, Served
from dinfer.serving.gateway.monitoring.failures import LastError
from dinfer.serving.gateway.routing import Routing
from dinfer.serving.gateway.trials.made_up import Tensors, guesses
from dinfer.serving.gateway.trials.runner import MOST_AT_ONCE, AbsentCallee, Runner

if TYPE_CHECKING:
    from dinfer.serving.gateway.trials.checks import Check

logger = logging.getLogger(__name__)

_MADE_UP = "made-up inputs"
_WAY_OUT = " To skip this trial, put `checks: []` in its dinfer.yaml."


class Sample(NamedTuple):
    """One entry of a config's `model_warmup`."""

    name: str
    inputs: Tensors
    """Of one row, without the batch's dimension."""
    batch_size: int
    runs: int
    has_files: bool


class Trials(NamedTuple):
    """What a version's own files have it run on."""

    samples: Sequence[Sample] = ()
    checks: Sequence["Check"] = ()
    script_seconds: float = timers.SCRIPT_TRIAL.usual
    """With neither, how long a script may take over made-up inputs."""


class VersionTrial:
    def __init__(
        self, core: _core.Gateway, routing: Routing, models: Models, offer: Offer, others: Sequence[Offer]
    ) -> None:
        """`others` are the models that it may use, as they will be offered together with it."""
        self._offer, self._wiring = offer, routing.table.plans[offer.plan_id].wiring
        self._runner = partial(Runner, core, routing)
        self._others, self._on_offer = others, list(models)
        versions = [each for each in self._on_offer if each.wiring.name == self._wiring.name]
        same = [each for each in versions if each.wiring.version == self._wiring.version]
        self._serving = next(iter(same or versions), None)
        self._patience = timers.SERVING_SCRIPT.seconds

    def run(self, trials: Trials, shapes: Mapping[str, Sequence[int]]) -> None:
        """Raises an UnavailableError if it may do better later, and else a ModelError."""
        own, serving = self._offer, self._serving and self._serving.offer
        if serving and (serving.plan_id, serving.policy.steps) == (own.plan_id, own.policy.steps):
            return  # a new coordinator has adopted it
        for sample in trials.samples:
            self._warm_up(sample, compares=not trials.checks)
        for number, check in enumerate(trials.checks, 1):
            self._check(number, check)
        if serving and not (trials.samples or trials.checks):
            self._try_made_up_inputs(shapes, trials.script_seconds)

    def _warm_up(self, sample: Sample, compares: bool) -> None:
        what = f"its model_warmup {sample.name[:200]!r}"
        with _failing(what):
            runner = self._runner(self._offer, self._others, sample.inputs)
        rows = sample.batch_size if runner.takes_batches else 1
        inputs, requests = (
            _with_rows(sample.inputs, rows, runner.served),
            min(sample.batch_size // rows, MOST_AT_ONCE),
        )
        for replica in range(runner.replicas):
            deadline = _deadline()
            with (
                _failing(what),
                _unquoted(runner.served, sample.has_files),
                ThreadPoolExecutor(requests) as pool,
            ):
                for _ in range(sample.runs):
                    calls = [pool.submit(runner.run, inputs, replica, deadline) for _ in range(requests)]
                    answer, *_ = [call.result() for call in calls]
            if compares:
                self._compare(inputs, answer, what, is_asked_for=True)

    def _check(self, number: int, check: "Check") -> None:
        with _failing(f"check {number} ({check.inputs.label})"):
            runner = self._runner(self._offer, self._others, {})
            signature = runner.served.signature
            inputs = check.request(signature)
            for replica in range(runner.replicas):
                with _unquoted(runner.served):
                    answer = runner.run(inputs, replica, _deadline())
                check.verify(answer, signature)

    def _try_made_up_inputs(self, shapes: Mapping[str, Sequence[int]], script_seconds: float) -> None:
        """They may suit no version, so only a crash or a run with no end counts against it by itself."""
        runner, refused = self._runner(self._offer, self._others, {}), []
        if runner.may_take_a_slot or not runner.takes_made_up_inputs:
            return
        what, began = f"on {_MADE_UP}", time.monotonic()
        seconds = script_seconds if runner.has_script else timers.TRIAL.seconds
        for inputs in guesses(runner.served.signature.inputs, _as_clients_see(shapes, runner.served)):
            with _failing(what, seconds, _WAY_OUT):
                try:
                    answers = [runner.run(inputs, 0, began + seconds)]
                except Error as error:
                    if not runner.is_refusal(error):
                        raise
                    refused.append((inputs, error))
                    continue
                finally:
                    self._patience = timers.SERVING_SCRIPT.seconds + time.monotonic() - began
                with _unquoted(runner.served, runner.has_script):
                    answers += [runner.run(inputs, n, _deadline(seconds)) for n in range(1, runner.replicas)]
            for answer in {tuple(_only_nan(each)): each for each in answers}.values():
                self._compare(inputs, answer, _MADE_UP, is_asked_for=False)
            return
        for inputs, refusal in refused:
            if (theirs := self._ask_the_serving(inputs, False)).keys() - _only_nan(theirs):
                with (
                    _failing(f"{what}, which {self._serving_name} answers"),
                    _unquoted(runner.served, runner.has_script),
                ):
                    raise refusal

    def _compare(self, inputs: Tensors, answer: Tensors, what: str, is_asked_for: bool) -> None:
        if not (spoilt := _only_nan(answer)):
            return
        theirs = self._ask_the_serving(inputs, is_asked_for)
        numbers = theirs.keys() - _only_nan(theirs)
        dropped = theirs.keys() - answer.keys()  # a new output may be one of these, renamed
        renamed = answer.keys() - theirs.keys() if dropped and dropped <= numbers else set()
        if named := [name for name in spoilt if name in numbers | renamed]:
            raise ModelError(
                f"Its output {named[0]!r} is nothing but NaN on {what}, "
                f"which {self._serving_name} answers with numbers."
            )

    def _ask_the_serving(self, inputs: Tensors, is_asked_for: bool) -> Tensors:
        """Empty if there is none, if it fails too, or if asking could disturb it."""
        if self._serving is None:
            return {}
        try:
            others = [each.offer for each in self._on_offer] if self._others else []
            runner = self._runner(self._serving.offer, others, inputs)
        except UnavailableError:
            raise
        except Error:
            return {}
        disturbs = runner.may_take_a_slot and (self._serving.wiring.stateful or not is_asked_for)
        if disturbs or not runner.takes_made_up_inputs:
            return {}
        seconds = self._patience if runner.has_script and not is_asked_for else None
        try:
            return runner.run(inputs, 0, _deadline(seconds))
        except Error as error:
            if runner.is_refusal(error):
                return {}
            if isinstance(error, UnavailableError):
                raise
            logger.warning(
                "The new version of %s is not compared with %s, which has crashed or not finished.",
                self._wiring.name,
                self._serving_name,
            )
            self._serving = None  # more inputs could cost it more replicas
            return {}

    @property
    def _serving_name(self) -> str:
        assert self._serving is not None
        version = self._serving.wiring.version
        return "its earlier load" if version == self._wiring.version else f"version {version}"


def _deadline(seconds: float | None = None) -> float:
    return time.monotonic() + (seconds or timers.TRIAL.seconds)


@contextlib.contextmanager
def _failing(what: str, seconds: float | None = None, advice: str = "") -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        raise type(error)(f"For now, it fails {what}: {error}") from None
    except Error as error:
        is_late = isinstance(error, DeadlineError)
        reason = f"It has not answered within {seconds or timers.TRIAL.seconds:g} s." if is_late else error
        raise ModelError(f"It fails {what}: {reason}{advice}") from None


@contextlib.contextmanager
def _unquoted(served: Served, is_from_files: bool = True) -> Iterator[None]:
    """An engine or a script may quote a value, and every client can read why a load has failed."""
    try:
        yield
    except Error as error:
        is_own = isinstance(error, ModelError | DeadlineError | TooLargeError | AbsentCallee)
        if is_own or not is_from_files or _is_of_names_or_shapes(error):
            raise
        shown = LastError(0, error.code, str(error), True, True).shown(served.version.privacy)
        if shown != str(error) and not isinstance(error, InputError):
            logger.warning("A trial of %s has failed: %s", served.wiring.name, brief(error))
            shown = f"{shown.rstrip('.')}. The log may say more."
        raise from_code(error.code, shown) from None


def _is_of_names_or_shapes(error: Error) -> bool:
    """As the gateway's own refusals are."""
    starts = "The input ", "The request ", "The model has no "
    return isinstance(error, InputError) and str(error).startswith(starts)


def _only_nan(answer: Tensors) -> list[str]:
    floats = (name for name, x in answer.items() if x.dtype.kind == "f" or x.dtype == ml_dtypes.bfloat16)
    return [name for name in floats if answer[name].size and np.isnan(answer[name]).all()]


def _with_rows(inputs: Tensors, rows: int, served: Served) -> Tensors:
    signature, batched = served.signature, dict(inputs)
    for name in inputs.keys() & signature.input_names.keys():
        array, shape = inputs[name], signature.input(name).shape
        if served.offer.policy.max_batch if shape is None else len(shape) == array.ndim + 1:
            batched[name] = np.repeat(array[np.newaxis], rows, axis=0)
    return batched


def _as_clients_see(shapes: Mapping[str, Sequence[int]], served: Served) -> dict[str, Shape]:
    names = served.wiring.signature.input_names  # a shape may also be given for a state
    own = {names[name]: tuple(shape) for name, shape in shapes.items() if name in names}
    if (contract := served.offer.contract) is None:
        return own
    specs = {name: spec for name, spec in contract.inputs.items() if spec.tensor in own}
    return {name: spec.client_shape(own[spec.tensor]) for name, spec in specs.items()}
