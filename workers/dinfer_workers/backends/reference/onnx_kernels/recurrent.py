"""RNN, GRU and LSTM. onnx.reference ignores several of their options and operands."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.onnx_kernels import kernel
from dinfer_workers.backends.reference.onnx_kernels.activations import leaky_relu, sigmoid
from dinfer_workers.backends.reference.onnx_kernels.common import affine
from dinfer_workers.backends.reference.onnx_kernels.common.operands import (
    byte_type,
    chosen,
    common_type,
    gives,
    prepare_together,
    require_operands,
    widened,
)

_Map: TypeAlias = Callable[[Array], Any]
_State: TypeAlias = tuple[Array, ...]
_Cell: TypeAlias = Callable[..., _State]
"""From one step's projected input and the state, to the next state. The hidden state comes first."""

# Each with the defaults of the parameters that it takes: none, alpha, or alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (sigmoid, ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
    "leakyrelu": (lambda alpha, x: leaky_relu(x, alpha), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: np.where(x > alpha, x, 0), (1,)),
    "elu": (lambda alpha, x: np.where(x < 0, alpha * np.expm1(x), x), (1,)),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (1, 0)),
    "scaledtanh": (lambda alpha, beta, x: alpha * np.tanh(beta * x), (1, 1)),
    "hardsigmoid": (lambda alpha, beta, x: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
}
_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class _Recurrence:
    """What the three operators share: directions, activations, layout and sequence lengths."""

    def __init__(self, site: Site, *defaults: str) -> None:
        self._backwards = chosen(site, "direction", "forward", _BACKWARDS)
        self._batch_first = bool(site.options.get("layout"))
        self._limit = site.options.get("clip")
        count, directions = len(defaults), len(self._backwards)
        stated = [name.decode(errors="replace").lower() for name in site.options.get("activations", ())]
        names = stated or defaults * directions
        require(len(names) >= count * directions, f"it needs {count * directions} activations")
        parameters = [iter(site.options.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
        functions: list[_Map] = []
        for name in names:
            require(name in _ACTIVATIONS, f"the activation {name!r} is not implemented")
            function, fallbacks = _ACTIVATIONS[name]
            functions.append(partial(function, *map(next, parameters, fallbacks)))
        self.activations = [functions[start : start + count] for start in range(0, count * directions, count)]

    def clip(self, gates: Array) -> Array:
        return gates if self._limit is None else np.clip(gates, -self._limit, self._limit)

    def run(
        self,
        data: Array,
        lengths: Array | None,
        initial: Sequence[Array | None],
        width: int,
        parts_of: Callable[[int], tuple[_Map, _Cell]],
    ) -> tuple[Array, ...]:
        """`parts_of` gives, for a direction, the projection of the whole input and the cell."""
        steps = self._time_first(data)
        if steps.ndim != 3:
            raise ValueError("the input must have rank 3")
        shape = (len(self._backwards), steps.shape[1], width)
        finals = [
            np.zeros(shape, steps.dtype) if given is None else self._time_first(given).copy()
            for given in initial
        ]
        if any(final.shape != shape for final in finals):
            raise ValueError(f"the initial state must hold {shape[0]} directions of {list(shape[1:])}")
        if lengths is not None and (
            lengths.shape != shape[1:2] or ((lengths < 0) | (lengths > len(steps))).any()
        ):
            raise ValueError(f"it needs {shape[1]} sequence lengths of 0 to {len(steps)}")
        history = np.zeros((len(steps), *shape), steps.dtype)
        for direction, backwards in enumerate(self._backwards):
            project, cell = parts_of(direction)
            state = tuple(final[direction] for final in finals)
            state = _unroll(cell, project(steps), state, lengths, backwards, history[:, direction])
            for final, value in zip(finals, state, strict=True):
                final[direction] = value
        if self._batch_first:
            history, finals = history.transpose(2, 0, 1, 3), [final.swapaxes(0, 1) for final in finals]
        return tuple(result.astype(data.dtype, copy=False) for result in (history, *finals))

    def _time_first(self, array: Array) -> Array:
        return widened(array.swapaxes(0, 1) if self._batch_first else array)


def _unroll(
    cell: _Cell, steps: Array, state: _State, lengths: Array | None, backwards: bool, history: Array
) -> _State:
    """Past its end a sequence keeps its state and gives zeros. An empty one ends in zeros too."""
    for time in range(len(steps))[:: -1 if backwards else 1]:
        following = cell(steps[time], *state)
        if lengths is None or (running := (time < lengths)[:, None]).all():
            state, history[time] = following, following[0]
        else:
            state = tuple(np.where(running, new, old) for new, old in zip(following, state, strict=True))
            history[time] = np.where(running, following[0], 0)
    return state if lengths is None else tuple(np.where(lengths[:, None] > 0, part, 0) for part in state)


def _transposed(weights: Array) -> Array:
    return np.ascontiguousarray(widened(weights).swapaxes(1, 2))


def _biases(bias: Array | None, direction: int, count: int) -> Array:
    """That of the input, and that of the hidden state."""
    return np.zeros((2, count), np.float32) if bias is None else widened(bias[direction]).reshape(2, count)


@kernel("RNN", inputs=(3, 6), outputs=(0, 2))
def rnn(site: Site) -> Kernel:
    recurrence = _Recurrence(site, "tanh")
    forward_of, recurrent_of = site.prepare(1, _transposed), site.prepare(2, _transposed)

    def run(data: Array, forward: Array, recurrent: Array, *rest: Array | None) -> tuple[Array, ...]:
        bias, lengths, initial = (*rest, None, None, None)[:3]
        forward, recurrent = forward_of(forward), recurrent_of(recurrent)
        width = recurrent.shape[1]

        def parts_of(direction: int) -> tuple[_Map, _Cell]:
            (activate,) = recurrence.activations[direction]
            return (
                lambda steps: steps @ forward[direction] + _biases(bias, direction, width).sum(0),
                lambda step, hidden: (activate(recurrence.clip(step + hidden @ recurrent[direction])),),
            )

        return recurrence.run(data, lengths, [initial], width, parts_of)

    return run


@kernel("GRU", inputs=(3, 6), outputs=(0, 2))
def gru(site: Site) -> Kernel:
    recurrence, resets_last = _Recurrence(site, "sigmoid", "tanh"), site.options.get("linear_before_reset")
    forward_of, recurrent_of = site.prepare(1, _transposed), site.prepare(2, _transposed)

    def run(data: Array, forward: Array, recurrent: Array, *rest: Array | None) -> tuple[Array, ...]:
        bias, lengths, initial = (*rest, None, None, None)[:3]
        forward, recurrent = forward_of(forward), recurrent_of(recurrent)
        width = recurrent.shape[1]

        def parts_of(direction: int) -> tuple[_Map, _Cell]:
            gate, activate = recurrence.activations[direction]
            input_bias, hidden_bias = _biases(bias, direction, 3 * width)
            for_gates, for_candidate = np.split(recurrent[direction], [2 * width], 1)
            gates_bias, candidate_bias = np.split(hidden_bias, [2 * width])

            def cell(step: Array, hidden: Array) -> _State:
                gates = gate(recurrence.clip(step[:, : 2 * width] + hidden @ for_gates + gates_bias))
                update, reset = gates[:, :width], gates[:, width:]
                if resets_last:
                    memory = reset * (hidden @ for_candidate + candidate_bias)
                else:
                    memory = (reset * hidden) @ for_candidate + candidate_bias
                candidate = activate(recurrence.clip(step[:, 2 * width :] + memory))
                return ((1 - update) * candidate + update * hidden,)

            return lambda steps: steps @ forward[direction] + input_bias, cell

        return recurrence.run(data, lengths, [initial], width, parts_of)

    return run


@kernel("LSTM", inputs=(3, 8), outputs=(0, 3))
def lstm(site: Site) -> Kernel:
    unroll = _lstm(site, lambda matrices, direction, rows: rows @ matrices[direction])
    forward_of, recurrent_of = site.prepare(1, _transposed), site.prepare(2, _transposed)

    def run(data: Array, forward: Array, recurrent: Array, *rest: Array | None) -> Any:
        recurrent = recurrent_of(recurrent)
        return unroll(data, forward_of(forward), recurrent, recurrent.shape[1], *rest)

    return run


@kernel("com.microsoft:DynamicQuantizeLSTM", inputs=12, outputs=(0, 3))
def dynamic_quantize_lstm(site: Site) -> Kernel:
    # Its weights come transposed. The input is quantized as a whole, and the hidden state at each step.
    require_operands(site, 0, 1, 2, 8, 9, 10, 11)
    common_type(site, (0, 3, 5, 6, 7, 8, 10), "float32")
    byte_type(site, 1, 9)
    byte_type(site, 2, 11)
    gives(site, np.float32, np.float32, np.float32)

    def centre(weights: Array, zero: Array) -> Array:
        return affine.exact_matrix(weights, zero.reshape(len(weights), 1, -1))

    def multiply(weights: tuple[Array, Array], direction: int, rows: Array) -> Any:
        (matrices, scales), (quantized, scale, zero) = weights, affine.quantize_dynamically(rows)
        sums = affine.integer_product(quantized, zero, matrices[direction])
        return sums.astype(np.float32) * (scale * scales[direction])

    unroll = _lstm(site, multiply)
    forward_of, recurrent_of = prepare_together(site, (1, 9), centre), prepare_together(site, (2, 11), centre)

    def run(data: Array, forward: Array, recurrent: Array, *rest: Any) -> Any:
        *optional, forward_scale, forward_zero, recurrent_scale, recurrent_zero = rest
        forward, recurrent = forward_of(forward, forward_zero), recurrent_of(recurrent, recurrent_zero)
        return unroll(
            data, (forward, forward_scale), (recurrent, recurrent_scale), recurrent.shape[1], *optional
        )

    return run


def _lstm(site: Site, multiply: Callable[[Any, int, Array], Any]) -> Callable[..., tuple[Array, ...]]:
    """`multiply` applies one direction of the weights, in whatever form they have, to rows."""
    recurrence, coupled = _Recurrence(site, "sigmoid", "tanh", "tanh"), site.options.get("input_forget")
    clip = recurrence.clip

    def unroll(
        data: Array, forward: Any, recurrent: Any, width: int, *rest: Array | None
    ) -> tuple[Array, ...]:
        bias, lengths, initial_hidden, initial_memory, peepholes = (*rest, *[None] * 5)[:5]

        def parts_of(direction: int) -> tuple[_Map, _Cell]:
            gate, activate, squash = recurrence.activations[direction]
            peeps = None if peepholes is None else widened(peepholes[direction]).reshape(3, width)

            def cell(step: Array, hidden: Array, memory: Array) -> _State:
                sums = step + multiply(recurrent, direction, hidden)
                admit, emit, keep, candidate = sums.reshape(len(sums), 4, width).swapaxes(0, 1)
                if peeps is not None:
                    admit, keep = admit + peeps[0] * memory, keep + peeps[2] * memory
                admit = gate(clip(admit))
                memory = (1 - admit if coupled else gate(clip(keep))) * memory + admit * activate(
                    clip(candidate)
                )
                return gate(clip(emit if peeps is None else emit + peeps[1] * memory)) * squash(
                    memory
                ), memory

            summed_bias = _biases(bias, direction, 4 * width).sum(0)
            return lambda steps: multiply(forward, direction, steps) + summed_bias, cell

        return recurrence.run(data, lengths, [initial_hidden, initial_memory], width, parts_of)

    return unroll
