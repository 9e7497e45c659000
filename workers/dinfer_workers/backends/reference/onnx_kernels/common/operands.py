"""What the ONNX builders share: checks on options and types, and operands made ready once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Site, require

Value = TypeVar("Value")


def chosen(site: Site, option: str, default: str, choices: Mapping[str, Value]) -> Value:
    """What `choices` holds for a string option."""
    name = (site.options.get(option) or default.encode()).decode(errors="replace")
    require(name in choices, f"{option} {name!r} is not implemented")
    return choices[name]


def require_operands(site: Site, *indices: int) -> None:
    """Nothing has checked an operator that ONNX does not define against a schema."""
    for index in indices:
        site.input(index)


def common_type(site: Site, indices: Sequence[int], *allowed: str) -> np.dtype[Any] | None:
    """The one type of those of these operands that are present, if it is known yet."""
    infos = filter(None, map(site.optional_input, indices))
    dtypes = {info.dtype for info in infos if info.dtype is not None}
    found = " and ".join(sorted(dtype.name for dtype in dtypes))
    require(
        len(dtypes) <= 1 and all(dtype.name in allowed for dtype in dtypes),
        f"its operands {list(indices)} are {found}, not all {' or all '.join(allowed)}",
    )
    return next(iter(dtypes), None)


def byte_type(site: Site, *indices: int) -> np.dtype[Any] | None:
    return common_type(site, indices, "int8", "uint8")


def gives(site: Site, *dtypes: np.dtype[Any] | type | None) -> None:
    """States the outputs' types, where they are known."""
    for index, dtype in enumerate(dtypes[: len(site.outputs)]):
        if dtype is not None:
            site.output_dtypes[index] = np.dtype(dtype)


def prepare_together(
    site: Site, indices: Sequence[int], convert: Callable[..., Value]
) -> Callable[..., Value]:
    """`Site.prepare` for several operands, which are converted once if all that are present are constant."""
    present = {index for index in indices if site.optional_input(index)}
    getters: list[Callable[[Any], Any]] = [
        site.prepare(index, _unchanged) if index in present else _unchanged for index in indices
    ]
    if present <= site.absorbed:
        prepared = convert(*(get(None) for get in getters))
        return lambda *_operands: prepared
    return lambda *operands: convert(*(get(item) for get, item in zip(getters, operands, strict=True)))


def _unchanged(value: Value) -> Value:
    return value


def widened(array: Array) -> Array:
    """As float32 if it is narrower: BLAS has no 16-bit floats, and sums in them would be poor."""
    return array.astype(np.float32) if array.itemsize < 4 else array


def channels_last(image: Array) -> Array:
    return image.transpose(0, *range(2, image.ndim), 1)


def channels_first(image: Array) -> Array:
    return image.transpose(0, -1, *range(1, image.ndim - 1))
