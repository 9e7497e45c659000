"""Mathematical functions of one operand."""

from collections.abc import Collection

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.arithmetic.fixed_point import (
    inverse_square_root,
)
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    FLOATS,
    INDEX,
    Quantized,
    all_quantized,
    dtype_of,
    is_float,
    ratio,
    require_same_quantization,
)
from dinfer_workers.backends.reference.tflite_kernels.common.tables import c_function, sampled, tabulated

_SIGNED = ("int8", "int16")
_PLAIN: dict[str, tuple[Kernel, Collection[str]]] = {
    "CEIL": (np.ceil, FLOAT),
    "COS": (lambda x: np.cos(x, dtype=np.float32), FLOATS),
    "FLOOR": (np.floor, FLOATS),
    "ROUND": (np.rint, FLOATS),
    "SIGN": (lambda x: np.subtract(x > 0, x < 0, dtype=np.int8), (*FLOAT, "float64", "int32")),
    "SIN": (lambda x: np.sin(x, dtype=np.float32), FLOATS),
    "SQUARE": (np.square, FLOAT),
}


@kernel(*_PLAIN, inputs=1)
def plain(site: Site) -> Kernel:
    function, dtypes = _PLAIN[site.layer.op_type]
    dtype_of(site.input(0), site.output, among=dtypes)
    return function


@kernel("ABS", inputs=1)
def absolute(site: Site) -> Kernel:
    dtype = dtype_of(site.input(0), site.output, among=(*FLOAT, *_SIGNED, "int32"))
    if dtype.name not in _SIGNED or (dtype == np.int16 and site.input(0).quantization is None):
        return np.abs
    source, result = all_quantized(site.input(0), site.output)
    multiplier = ratio(source.scale, result.scale)
    return tabulated(source, result, lambda values: multiplier.apply(np.abs(values)))


@kernel("NEG", inputs=1)
def negative(site: Site) -> Kernel:
    """Like LiteRT it negates stored values, so it refuses quantization for which that is wrong."""
    if dtype_of(site.input(0), site.output, among=FLOATS + _SIGNED + INDEX).name in _SIGNED:
        require_same_quantization(site.input(0), site.output)
        require(not (site.output.quantization and Quantized.of(site.output).zero), "it has a zero point")
    return np.negative


@kernel("EXP", inputs=1)
def exp(site: Site) -> Kernel:
    return np.exp if _is_float(site) else sampled(site, c_function("expf"))


@kernel("LOG", inputs=1)
def log(site: Site) -> Kernel:
    if _is_float(site):
        return np.log
    result = Quantized.of(site.output)
    lowest = np.float32((result.low - result.zero) * result.scale)
    return sampled(site, lambda x: np.where(x > 0, c_function("logf")(x), lowest))


@kernel("SQRT", inputs=1)
def sqrt(site: Site) -> Kernel:
    if _is_float(site):
        return np.sqrt
    source, result = all_quantized(site.input(0), site.output)

    def root(values: Array) -> Array:
        return np.asarray(np.trunc(np.sqrt(values.clip(0).astype(np.float32) * source.scale) / result.scale))

    return _of_positive(source, tabulated(source, result, root))


@kernel("RSQRT", inputs=1)
def rsqrt(site: Site) -> Kernel:
    if _is_float(site):
        return lambda x: 1 / np.sqrt(x)
    source, result = all_quantized(site.input(0), site.output)
    if source.dtype == np.int16:
        highest = np.float32(result.high * result.scale)
        return _of_positive(source, sampled(site, lambda x: np.where(x > 0, 1 / np.sqrt(x), highest)))
    to_result = ratio(1, source.scale**0.5 * result.scale)

    def inverse_root(values: Array) -> Array:
        roots = inverse_square_root(values).shifted(20).apply(np.ones_like(values))
        return np.where(values > 0, to_result.shifted(-20).apply(roots), 255)

    return _of_positive(source, tabulated(source, result, inverse_root))


def _is_float(site: Site) -> bool:
    return is_float(site.input(0), site.output, among=FLOAT + _SIGNED)


def _of_positive(source: Quantized, function: Kernel) -> Kernel:
    """An integer cannot hold NaN."""

    def run(data: Array) -> Array:
        if data.min(initial=source.zero) < source.zero:
            raise ValueError("a negative number has no square root")
        return np.asarray(function(data))

    return run
