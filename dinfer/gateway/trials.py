"""Runs on made-up inputs, before a model takes requests: to warm it, and to see whether it can be batched."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

import numpy as np

from dinfer.errors import BackendError, Error, InputError, LimitError, TransientError, UnavailableError
from dinfer.gateway.dispatch import Dispatcher
from dinfer.gateway.metadata import lacks_batch_dimension
from dinfer.graph import STRING, Array, Shape, TensorInfo
from dinfer.graph.strings import string_array
from dinfer.runtime.driver import Job
from dinfer.runtime.retry import MAX_ATTEMPTS, backoff_seconds
from dinfer.runtime.wiring import Wiring

Tensors = Mapping[str, Array]

# For a free dimension with no typical size. The first that the model takes is used.
_FREE_SIZES = (16, 128, 224, 1)
_LOST_WORKERS = 2
# Rows of unlike size and sign bring out whatever a model computes over the whole batch.
_SCALES = (8, -4, 1, 0.25)
# For each, the share of ones in what may be a mask or an index: only 0 and 1 are sure to be valid there.
_SHARES_OF_ONES = dict(zip(_SCALES, (1, 0, 0.75, 0.5), strict=True))
# An engine may report inputs that do not suit it as any of these.
_REFUSALS = (InputError, BackendError, LimitError)
_UNCHECKED = "it refuses made-up inputs, so its rows could not be checked (typical shapes may help)"


class Trials:
    def __init__(self, dispatcher: Dispatcher, model: Wiring, shapes: Mapping[str, Sequence[int]]) -> None:
        self._dispatcher, self._model = dispatcher, model
        self._typical = {model.signature.input(name).name: tuple(shape) for name, shape in shapes.items()}
        self._random = np.random.default_rng(0)

    async def warm(self) -> None:
        """Runs every replica once. It raises if a backend fails, but the model may refuse the inputs."""
        if (found := await self._find_shapes(self._typical, InputError)) is not None:
            replicas = self._dispatcher.table.routes(self._model).replicas
            for turn in range(max(map(len, replicas), default=0)):
                await self._run(self._made_up(found, 1), turn)

    async def batching_problem(self, most: int) -> str:
        """Why requests must not be joined, if they must not."""
        if self._model.stateful:
            return "it keeps state"
        if problem := lacks_batch_dimension(self._model.signature):
            return problem
        typical = {name: (1, *shape[1:]) for name, shape in self._typical.items()}
        if (shapes := await self._find_shapes(typical, *_REFUSALS)) is None:
            return _UNCHECKED
        rows, alone = [], []
        for row in (self._made_up(shapes, scale) for scale in _SCALES):
            with contextlib.suppress(*_REFUSALS):
                alone.append(await self._run(row))
                rows.append(row)
        if len(rows) < 2:
            return _UNCHECKED
        for start in range(0, len(rows) - 1, most):
            if problem := await self._compare(rows[start : start + most], alone[start : start + most]):
                return problem
        return ""

    async def _compare(self, rows: Sequence[Tensors], alone: Sequence[Tensors]) -> str:
        try:
            joined = await self._run({name: np.concatenate([row[name] for row in rows]) for name in rows[0]})
        except _REFUSALS as error:
            return f"a batch of {len(rows)} fails: {error}"
        for name, batch in joined.items():
            for index, answers in enumerate(alone):
                if batch.shape[:1] != (len(rows),) or answers[name].shape != (1, *batch.shape[1:]):
                    return f"its output {name!r} does not have one row for each row of the inputs"
                if not _agree(batch[index : index + 1], answers[name]):
                    return f"a row of its output {name!r} changes when other rows are in the batch"
        return ""

    async def _find_shapes(
        self, typical: Mapping[str, Shape], *refusals: type[Error]
    ) -> Mapping[str, Shape] | None:
        inputs = self._model.signature.inputs
        guesses = (
            tuple(typical.get(info.name, _guess(info, size)) for info in inputs) for size in _FREE_SIZES
        )
        for guess in dict.fromkeys(guesses):
            shapes = {info.name: shape for info, shape in zip(inputs, guess, strict=True)}
            try:
                await self._run(self._made_up(shapes, 1))
            except refusals:
                continue
            return shapes
        return None

    def _made_up(self, shapes: Mapping[str, Shape], scale: float) -> Tensors:
        return {
            info.name: self._values(info, shapes[info.name], scale) for info in self._model.signature.inputs
        }

    def _values(self, info: TensorInfo, shape: Shape, scale: float) -> Array:
        assert info.dtype is not None  # or the model would not be served
        uniform = np.asarray(self._random.random(shape))
        if info.dtype == STRING:
            return string_array([b"%d" % (100 * value) for value in uniform.flat], shape)
        if info.dtype.kind in "iu" and info.dtype.itemsize <= 2:  # pixels, samples or quantized values
            return np.asarray(uniform * 15 * (scale if info.dtype.kind == "i" else abs(scale)), info.dtype)
        if info.dtype.kind in "iub":
            return np.asarray(uniform < _SHARES_OF_ONES[scale], info.dtype)
        return np.asarray(uniform * scale, info.dtype)

    async def _run(self, inputs: Tensors, turn: int = 0) -> Tensors:
        """On one replica of each stage, so that a crash takes no more than that."""
        job = Job(self._model, inputs, tuple(info.name for info in self._model.signature.outputs))
        lost = 0
        for failures in range(MAX_ATTEMPTS):
            await asyncio.sleep(backoff_seconds(failures))
            routes = await self._dispatcher.await_routes(job)
            linked = [[host for host in hosts if host in self._dispatcher.links] for hosts in routes.replicas]
            outcome = await self._dispatcher.attempt(job, [hosts[turn:][:1] or hosts[:1] for hosts in linked])
            if not isinstance(outcome, Error):
                return {name: array.copy() for name, array in outcome.items()}
            if not isinstance(outcome, UnavailableError):
                break
            if not isinstance(outcome, TransientError) and (lost := lost + 1) == _LOST_WORKERS:
                raise BackendError(f"Workers crashed each time that they ran {self._model.name!r}.")
        assert isinstance(outcome, Error)
        raise outcome


def _guess(info: TensorInfo, free_size: int) -> Shape:
    dims = (None,) if info.shape is None else info.shape
    return tuple(dim if isinstance(dim, int) else free_size if axis else 1 for axis, dim in enumerate(dims))


def _agree(batched: Array, alone: Array) -> bool:
    """An engine may add in another order for another shape, so floats may differ by rounding."""
    if batched.dtype.kind in "iubO":
        return bool(np.array_equal(batched, alone))
    share = 1e-4 if alone.dtype.itemsize > 2 else 1e-2
    batched, alone = batched.astype(np.float64), alone.astype(np.float64)
    peak = np.abs(alone[np.isfinite(alone)]).max(initial=0)
    return bool(np.allclose(batched, alone, rtol=0, atol=share * peak + 1e-6, equal_nan=True))
