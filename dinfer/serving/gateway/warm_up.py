"""Runs on made-up inputs, before a model takes requests: to warm it, and to try a batch on it."""

from collections.abc import Mapping, Sequence

import numpy as np

from dinfer.errors import BackendError, Error, InputError, LimitError, TransientError, UnavailableError
from dinfer.ir.graph import STRING, Array, Shape, TensorInfo
from dinfer.ir.graph.strings import string_array
from dinfer.serving.gateway.routing import Routing

Tensors = Mapping[str, Array]

# For a free dimension with no typical size. The first that the model takes is used.
_FREE_SIZES = (16, 128, 224, 1)
# An engine may report inputs that do not suit it as any of these.
_REFUSALS = (InputError, BackendError, LimitError)


class WarmUp:
    def __init__(self, routing: Routing, plan_id: str, shapes: Mapping[str, Sequence[int]]) -> None:
        self._executor, self._routed = routing.executor, routing.plans[plan_id]
        self._routes = routing.table.plans[plan_id]
        self._model = model = self._routes.wiring
        self._inputs = [info for info in model.signature.inputs if not info.optional]
        names = model.signature.input_names  # a shape may also be given for a state
        self._typical = {names[name]: tuple(shape) for name, shape in shapes.items() if name in names}

    def warm(self) -> None:
        """Runs every replica once. It raises if a backend fails, but the model may refuse the inputs."""
        if (found := self._find_shapes(self._typical, InputError)) is not None:
            for turn in range(max(map(len, self._routes.replicas), default=0)):
                self._run(self._made_up(found), turn)

    def batching_problem(self) -> str:
        """Why joining would only waste runs. Whether it changes answers is for the dialect to say."""
        typical = {name: (1, *shape[1:]) for name, shape in self._typical.items()}
        if (shapes := self._find_shapes(typical, *_REFUSALS)) is None:
            return ""
        try:
            outputs = self._run({n: np.concatenate([row, row]) for n, row in self._made_up(shapes).items()})
        except _REFUSALS as error:
            return f"a batch of 2 fails: {error}"
        has_rows = all(array.shape[:1] == (2,) for array in outputs.values())
        return "" if has_rows else "its outputs do not have one row for each row of the inputs"

    def _find_shapes(
        self, typical: Mapping[str, Shape], *refusals: type[Error]
    ) -> Mapping[str, Shape] | None:
        inputs = self._inputs
        guesses = (
            tuple(typical.get(info.name, _guess(info, size)) for info in inputs) for size in _FREE_SIZES
        )
        for guess in dict.fromkeys(guesses):
            shapes = {info.name: shape for info, shape in zip(inputs, guess, strict=True)}
            try:
                self._run(self._made_up(shapes))
            except refusals:
                continue
            return shapes
        return None

    def _made_up(self, shapes: Mapping[str, Shape]) -> Tensors:
        return {info.name: _values(info, shapes[info.name]) for info in self._inputs}

    def _run(self, inputs: Tensors, turn: int = 0) -> Tensors:
        """On one replica of each stage, so that a crash takes no more than that."""
        outputs = [info.name for info in self._model.signature.outputs]
        try:
            return self._executor.run(self._routed, dict(inputs), outputs, retry="trial", replica=turn)
        except TransientError:
            raise
        except UnavailableError:
            raise BackendError(f"Workers crashed each time that they ran {self._model.name!r}.") from None


def _guess(info: TensorInfo, free_size: int) -> Shape:
    dims = (None,) if info.shape is None else info.shape
    return tuple(dim if isinstance(dim, int) else free_size if axis else 1 for axis, dim in enumerate(dims))


def _values(info: TensorInfo, shape: Shape) -> Array:
    assert info.dtype is not None  # or the model would not be served
    uniform = np.asarray(np.random.default_rng(0).random(shape))
    if info.dtype == STRING:
        return string_array([b"%d" % (100 * value) for value in uniform.flat], shape)
    if info.dtype.kind in "iu" and info.dtype.itemsize <= 2:  # pixels, samples or quantized values
        return np.asarray(uniform * 15, info.dtype)
    if info.dtype.kind in "iub":  # only 0 and 1 are sure to be valid in what may be a mask or an index
        return np.asarray(uniform < 0.75, info.dtype)
    return np.asarray(uniform, info.dtype)
