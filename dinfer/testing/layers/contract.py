"""Holds a workload to the promises of `Workload.run`."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dinfer.backend import Array, Graph, Workload


class CheckedWorkload:
    """Raises AssertionError from the run in which a promise is broken."""

    def __init__(self, workload: Workload, subgraph: Graph) -> None:
        self._workload = workload
        self._subgraph = subgraph
        self._handed_out: list[tuple[Array, Array]] = []
        """Each result so far, with a copy of it."""

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Runs in each way that the runtime may, and all must agree."""
        names = self._subgraph.outputs
        first = self._run({name: array.copy() for name, array in inputs.items()}, None, None)
        answers = {name: first[name].copy() for name in names}
        ways: dict[str, tuple[Callable[[Array], Array], Sequence[str] | None, dict[str, object] | None]] = {
            "on read-only inputs, in a sequence": (_read_only, None, {}),
            "on inputs that are not contiguous, for one output": (_strided, names[-1:], None),
        }
        for way, (arrange, wanted, state) in ways.items():
            results = self._run({name: arrange(array) for name, array in inputs.items()}, wanted, state)
            for name, result in results.items():
                peak = np.abs(answers[name].astype(float)).max(initial=0) if result.dtype.kind == "f" else 0
                same = result.shape == answers[name].shape
                _expect(
                    same and np.allclose(result, answers[name], rtol=0, atol=1e-6 * peak, equal_nan=True),
                    f"{name!r} came out otherwise {way}.",
                )
        return answers

    def _run(
        self, inputs: Mapping[str, Array], wanted: Sequence[str] | None, state: dict[str, object] | None
    ) -> dict[str, Array]:
        before = {name: array.copy() for name, array in inputs.items()}
        given = dict(inputs)
        results = self._workload.run(given, wanted, state)
        for name, array in inputs.items():
            unchanged = given.get(name) is array and array.shape == before[name].shape
            _expect(
                unchanged and array.tobytes() == before[name].tobytes(), f"It changed its input {name!r}."
            )
        for result, copy in self._handed_out:
            _expect(result.tobytes() == copy.tobytes(), "A run overwrote the result of an earlier one.")
        checked = {name: self._checked(name, results) for name in wanted or self._subgraph.outputs}
        self._handed_out += [(result, result.copy()) for result in checked.values()]
        return checked

    def _checked(self, name: str, results: Mapping[str, Array]) -> Array:
        _expect(name in results, f"It did not give its output {name!r}.")
        result, info = results[name], self._subgraph.tensors[name]
        _expect(isinstance(result, np.ndarray), f"{name!r} is a {type(result).__name__}, not an array.")
        _expect(
            result.dtype == info.dtype and info.admits(result.shape),
            f"{name!r} is {result.dtype} {result.shape}; expected {info.dtype} {info.shape}.",
        )
        return result


def _read_only(array: Array) -> Array:
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def _strided(array: Array) -> Array:
    return np.stack([array, np.zeros_like(array)], axis=-1)[..., 0]


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(f"The workload broke its contract. {problem}")
