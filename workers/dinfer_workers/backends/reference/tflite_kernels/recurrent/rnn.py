"""Plain recurrent layers, and SVDF."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic.fixed_point import Multiplier, saturate
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    ACTIVATION_BOUNDS,
    FLOAT,
    Quantized,
    dtype_of,
    fused_bounds,
    require_rank,
)
from dinfer_workers.backends.reference.tflite_kernels.recurrent.recurrence import (
    Operands,
    Product,
    Scan,
    activation,
    both_ways,
    integer_product,
    one_way,
    real_product,
    real_weights,
    symmetric_scale,
)


@kernel("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", inputs=5)
def rnn(site: Site) -> Kernel:
    """float32 and hybrid."""
    dtype_of(site.input(0), site.output, among=FLOAT)
    return one_way(site, _scan(site, first=1), is_sequence=site.layer.op_type != "RNN")


@kernel("BIDIRECTIONAL_SEQUENCE_RNN", inputs=12, outputs=(1, 2))
def bidirectional_rnn(site: Site) -> Kernel:
    """float32 and hybrid."""
    is_weighted = bool(site.optional_input(10) or site.optional_input(11))
    scans = [_scan(site, first, weights if is_weighted else None) for first, weights in ((1, 10), (5, 11))]
    return both_ways(site, scans[0], scans[1], auxiliary=9, is_weighted=is_weighted)


def _scan(site: Site, first: int, auxiliary_weights: int | None = None) -> Scan:
    from_input, from_state = real_product(site, first), real_product(site, first + 1)
    from_auxiliary = real_product(site, auxiliary_weights) if auxiliary_weights else None
    bias, state = first + 2, first + 3
    dtype_of(site.input(bias), site.input(state), among=FLOAT)
    site.updates(state)
    activate = activation(site)

    def scan(operands: Operands, data: Array, auxiliary: Array | None) -> tuple[Array, Array]:
        outputs = operands[bias] + from_input(operands, data)
        if from_auxiliary and auxiliary is not None:
            outputs += from_auxiliary(operands, auxiliary)
        hidden = operands[state].reshape(outputs.shape[1:])
        for step, drive in enumerate(outputs):
            hidden = outputs[step] = activate(drive + from_state(operands, hidden))
        return outputs, hidden.reshape(operands[state].shape)

    return scan


@kernel("SVDF", inputs=5)
def svdf(site: Site) -> Kernel:
    """float32, hybrid, and int8 with int16 state."""
    rank = site.options.get("rank", 0)
    require(rank > 0, "it has no rank")
    require_rank(2, *map(site.input, range(3)))
    site.updates(4)
    is_integer = dtype_of(site.input(0), site.output, among=(*FLOAT, "int8")) == np.int8
    features, time_weights, finish = _integer_svdf(site) if is_integer else _real_svdf(site)

    def run(*operands: Any) -> tuple[Array, Array]:
        data, _, _, bias, state = operands
        weights = time_weights(operands)
        # Each filter remembers its last few features, the newest last.
        past = state.reshape(data.shape[0], *weights.shape)[..., 1:]
        window = np.concatenate([past, features(operands, data)[..., None]], axis=-1)
        sums = (window * weights).reshape(len(data), len(weights) // rank, rank * weights.shape[1]).sum(-1)
        return finish(sums if bias is None else sums + bias), window.reshape(state.shape)

    return run


_SvdfParts: TypeAlias = tuple[Product, Callable[[Operands], Array], Callable[[Array], Array]]


def _real_svdf(site: Site) -> _SvdfParts:
    dtype_of(site.input(4), site.optional_input(3) or site.output, among=FLOAT)
    return real_product(site, 1), real_weights(site, 2), activation(site)


def _integer_svdf(site: Site) -> _SvdfParts:
    dtype_of(site.input(2), site.input(4), among=("int16",))
    if bias := site.optional_input(3):
        dtype_of(bias, among=("int32",))
    # LiteRT insists on RELU, and leaves it to the result's zero point.
    require(fused_bounds(site) == ACTIVATION_BOUNDS["RELU"], "with integers its activation must be RELU")
    source, result = Quantized.of(site.input(0)), Quantized.of(site.output)
    feature_scale, time_scale, state_scale = (symmetric_scale(site.input(index)) for index in (1, 2, 4))
    to_state = Multiplier.of(np.float32(source.scale) * feature_scale / state_scale)
    to_result = Multiplier.of(state_scale * time_scale / np.float32(result.scale))
    product = integer_product(site, 1, source)
    return (
        lambda operands, data: saturate(to_state.apply(product(operands, data)), 16),
        lambda operands: operands[2],
        lambda sums: result.rescale(sums.astype(np.int32), to_result),
    )
