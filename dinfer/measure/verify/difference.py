"""How far one tensor is from another, and how far it may be."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import ml_dtypes
import numpy as np

from dinfer.ir.graph import Array, Quantization, TensorInfo, format_shape
from dinfer.ir.graph.strings import map_to_bytes

_MASKED = -1e9  # models write this, or less, for minus infinity


@dataclass(frozen=True)
class Difference:
    """Errors are in real values, so dequantized, and cover the elements that are finite on both sides."""

    elements: int
    differing: int
    largest: float = 0.0
    steps: int | None = None
    """The largest error in quantization steps. None unless the tensor is quantized."""
    peak: float = 0.0
    """The largest magnitude that was expected, apart from a mask's."""
    rmse: float = 0.0
    cosine: float | None = None
    """None where it means nothing: for strings, or if only one side is all zeros."""
    index: tuple[int, ...] | None = None
    """Where the largest error is, or the first element that `mismatch` is about."""
    mismatch: str | None = None
    """A difference that no tolerance excuses: in type, shape, strings, or where NaN and infinity are."""
    epsilon: float | None = None
    """The precision of a floating-point type. None for the rest."""

    @property
    def share_of_peak(self) -> float:
        return self.largest / self.peak if self.peak else math.inf if self.largest else 0.0

    def as_json(self) -> dict[str, Any]:
        """JSON has no infinity, which an error beyond the range of float64 becomes."""
        fields = asdict(self)
        del fields["epsilon"]
        return {key: None if value == math.inf else value for key, value in fields.items()}

    @property
    def unquoted(self) -> str:
        """Without a mismatch's example, for what a server's clients can read."""
        return str(self).partition(": ")[0]

    def __str__(self) -> str:
        if self.mismatch:
            return self.mismatch
        if not self.differing:
            return "identical"
        if self.steps is not None:
            return f"{self.steps} step{'s' * (self.steps != 1)}"
        return f"{self.largest:.3g}" + (f" ({self.share_of_peak:.2g} of peak)" if self.peak else "")


@dataclass(frozen=True)
class Tolerance:
    """The default is what two correct kernels can differ by. Plain integers and booleans must be equal."""

    share_of_peak: float | None = None
    """For floats. The default is 1e-4, or 4 roundings of a type that is coarser than that."""
    floor: float = 1e-6
    steps: int | None = 1
    """For quantized tensors. With None, their real values are judged as floats are."""

    def used_by(self, difference: Difference) -> float:
        """The error over what is allowed: up to 1 is within tolerance. It ranks unlike tensors."""
        if difference.mismatch:
            return math.inf
        error, allowed = difference.largest, 0.0
        if difference.steps is not None and self.steps is not None:
            error, allowed = difference.steps, self.steps
        elif difference.steps is not None or difference.epsilon is not None:
            allowed = self.share_for(difference) * difference.peak + self.floor
        return error / allowed if allowed else math.inf if error else 0.0

    def share_for(self, difference: Difference) -> float:
        usual = max(1e-4, 4 * (difference.epsilon or 0))
        return usual if self.share_of_peak is None else self.share_of_peak

    def admits(self, difference: Difference) -> bool:
        return self.used_by(difference) <= 1


EXACT = Tolerance(share_of_peak=0.0, floor=0.0, steps=0)
USUAL = Tolerance()
DYNAMICALLY_QUANTIZED = Tolerance(share_of_peak=0.03)
"""For integer weights with float activations, which an engine may round to 8 bits as it runs."""


def difference(actual: Array, expected: Array, info: TensorInfo | None = None) -> Difference:
    """Both arrays hold stored values. `info` says how they are quantized, if they are."""
    count = expected.size
    if actual.shape != expected.shape:
        shapes = f"the shape is {format_shape(actual.shape)}, not {format_shape(expected.shape)}"
        return Difference(count, count, mismatch=shapes)
    if _is_text(actual) and _is_text(expected):
        unequal = np.asarray(map_to_bytes(actual) != map_to_bytes(expected))
        where, mismatch = _mismatch(unequal, actual, expected, "the strings differ")
        return Difference(count, int(unequal.sum()), index=where, mismatch=mismatch)
    if actual.dtype != expected.dtype:
        return Difference(count, count, mismatch=f"the type is {actual.dtype}, not {expected.dtype}")
    with np.errstate(all="ignore"):
        return _of_numbers(actual, expected, info.quantization if info else None)


def _of_numbers(actual: Array, expected: Array, quantization: Quantization | None) -> Difference:
    epsilon, steps = _epsilon(expected.dtype), None
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    got, want = actual.astype(wide), expected.astype(wide)
    finite = np.isfinite(got) & np.isfinite(want)
    odd = ~finite & (got != want) & ~(np.isnan(got) & np.isnan(want))
    where, mismatch = _mismatch(odd, actual, expected, "NaN or infinity is not the same on both sides")
    got, want = np.where(finite, got, 0), np.where(finite, want, 0)
    errors = np.abs(got - want) if epsilon else _distances(actual, expected)
    differing = int(np.count_nonzero(errors) + np.count_nonzero(odd))
    if quantization is not None and not epsilon:
        steps = int(errors.max(initial=0))
        scale, zero = (
            _along(values, quantization.axis, want.ndim)
            for values in (quantization.scales, quantization.zero_points)
        )
        got, want, errors = (got - zero) * scale, (want - zero) * scale, errors * np.abs(scale)
    largest = float(errors.max(initial=0))
    if largest and where is None:
        where = _position(errors)
    return Difference(
        elements=expected.size,
        differing=differing,
        largest=largest,
        steps=steps,
        peak=_peak(want, errors),
        rmse=_norm(errors) / math.sqrt(max(int(finite.sum()), 1)),
        cosine=_cosine(got, want) if largest else 1.0,
        index=where,
        mismatch=mismatch,
        epsilon=epsilon,
    )


def _peak(want: Array, errors: Array) -> float:
    """An attention mask's filler would set a tolerance that any scores pass, so it is left out."""
    if want.dtype.kind == "f" and (lowest := want.min(initial=0)) <= _MASKED:
        masked = (want == lowest) & (errors == 0)
        want = want[~masked] if np.count_nonzero(masked) > 1 else want
    return float(np.abs(want).max(initial=0))


def _is_text(array: Array) -> bool:
    return array.dtype.kind in "OSUT"


def _epsilon(dtype: np.dtype[Any]) -> float | None:
    try:
        return float(ml_dtypes.finfo(dtype).eps)
    except ValueError:  # not a floating-point type
        return None


def _distances(first: Array, second: Array) -> Array:
    """Between integers. Unsigned arithmetic is exact even where float64 cannot tell neighbours apart."""
    high, low = (np.asarray(pick(first, second)).astype(np.uint64) for pick in (np.maximum, np.minimum))
    return np.asarray(high - low, np.float64)


def _along(values: tuple[float, ...], axis: int | None, rank: int) -> Array:
    if axis is None or len(values) == 1:
        return np.asarray(values[0], np.float64)
    return np.reshape(values, [-1 if each == axis % rank else 1 for each in range(rank)])


def _norm(values: Array) -> float:
    """Scaled first, so that no square overflows or vanishes."""
    peak = float(np.abs(values).max(initial=0))
    return peak * float(np.linalg.norm(np.ravel(values / peak))) if 0 < peak < math.inf else peak


def _cosine(first: Array, second: Array) -> float | None:
    norms = _norm(first), _norm(second)
    if not all(0 < norm < math.inf for norm in norms):
        return None
    return float(np.clip(np.vdot(first / norms[0], second / norms[1]).real, -1, 1))


def _position(values: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(values), values.shape)))


def _mismatch(
    wrong: Array, actual: Array, expected: Array, what: str
) -> tuple[tuple[int, ...] | None, str | None]:
    if not wrong.any():
        return None, None
    where = _position(wrong)
    got, want = (repr(side.item(*where))[:60] for side in (actual, expected))
    return where, f"{what} in {wrong.sum()} of {wrong.size} places: {list(where)} is {got}, not {want}"
