"""Checks one TFLite operator against the schema, and works out the types of its results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dinfer.compiler.network.arguments import Mismatch, require
from dinfer.compiler.network.emitter import Stated
from dinfer.errors import listing
from dinfer.ir.dialects.tflite.facts import BODY_OPTION, CUSTOM
from dinfer.ir.dialects.tflite.tables import enum_names, options_table, schema, to_fields
from dinfer.ir.graph import Layer, Quantization, TensorInfo


def _by_operator(table: Mapping[Any, str]) -> dict[str, Any]:
    return {op: value for value, ops in table.items() for op in ops.split()}


_OPERATORS = set(enum_names(schema.BuiltinOperator).values()) - {"CUSTOM"}
_ENUMS = _by_operator(
    {
        schema.ActivationFunctionType: "fused_activation_function",
        schema.MirrorPadMode: "mode",
        schema.Padding: "padding",
        schema.TensorType: "idx_out_type in_data_type out_data_type out_type output_type quantized_bias_type",
    }
)
_TYPE_OPTIONS = ("idx_out_type", "out_data_type", "out_type", "output_type")
_FIRST_VERSIONS = {"BROADCAST_TO": 2}

# A result is like the first operand, unless it is listed here.
_LIKE_OPERAND = _by_operator(
    {
        1: "EMBEDDING_LOOKUP FILL SCATTER_ND SELECT SELECT_V2 SPLIT",
        2: "CONV_3D_TRANSPOSE ONE_HOT SPARSE_TO_DENSE TRANSPOSE_CONV",
    }
)
_RESULT_TYPES = _by_operator(
    {
        "bool": "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL",
        "complex64": "RFFT2D",
        "float32": "COMPLEX_ABS DEQUANTIZE IMAG RANDOM_STANDARD_NORMAL RANDOM_UNIFORM REAL",
        "int32": "ARG_MAX ARG_MIN BUCKETIZE RANK SHAPE",
        "int64": "MULTINOMIAL WHERE",
    }
)
_WITH_INDICES = ("TOPK_V2", "UNIQUE")


def with_options(layer: Layer, results: Sequence[TensorInfo]) -> Layer:
    """With every option of the operator's table, as in a file."""
    op, given = layer.op_type, dict(layer.attributes)
    details: dict[str, Any] = {"version": _FIRST_VERSIONS.get(op, 1)}
    defaults: dict[str, Any] = {}
    if op.startswith(CUSTOM):
        defaults["custom_options"] = b""
    elif table := options_table(op):
        details["options"] = table
        blank = getattr(schema, f"{table}T")()
        defaults = to_fields(_with_empty_vectors(blank))
    # These follow from the layer itself, and LiteRT relies on them.
    counts = {"values_count": len(layer.inputs), "num": len(results), "num_splits": len(results)}
    for key in defaults:
        if key in counts:
            require(given.setdefault(key, counts[key]) == counts[key], f"its {key} must be {counts[key]}")
        require(not BODY_OPTION.search(key), "a network cannot hold an operator that has a body")
        if key in _TYPE_OPTIONS:
            given.setdefault(key, str(results[-1].dtype).upper())
    if unknown := given.keys() - defaults.keys():
        raise Mismatch(f"it has no option {listing(sorted(unknown))}; it has {listing(defaults)}")
    attributes = defaults | {key: _plain(key, value, defaults[key]) for key, value in given.items()}
    return replace(
        layer, attributes={k: v for k, v in attributes.items() if v not in ((), b"")}, details=details
    )


def _with_empty_vectors(table: Any) -> Any:
    vars(table).update({key: [] for key, value in vars(table).items() if value is None})
    return table


def _plain(key: str, value: Any, default: Any) -> Any:
    if isinstance(value, str) and key in _ENUMS:
        codes = {name: code for code, name in enum_names(_ENUMS[key]).items()}
        require(value in codes, f"{key} is one of {listing(codes)}, not {value!r}")
        return codes[value]
    if isinstance(default, bytes):
        require(isinstance(value, bytes), f"{key} takes bytes")
        return value
    if isinstance(default, tuple):
        require(
            np.ndim(value) == 1 and np.asarray(value).dtype.kind in "iuf", f"{key} takes a list of numbers"
        )
        return tuple(np.asarray(value).tolist())
    kinds = "biuf" if isinstance(default, float) else "biu"
    require(np.ndim(value) == 0 and np.asarray(value).dtype.kind in kinds, f"{key} cannot be {value!r}")
    return float(np.float32(value)) if isinstance(default, float) else type(default)(value)


def typed_results(
    layer: Layer, inputs: Sequence[TensorInfo | None], stated: Sequence[Stated]
) -> list[TensorInfo]:
    """A file states these, so the kernels can only check them. Shapes are left as they were stated."""
    op = layer.op_type
    require(op in _OPERATORS or op.startswith(CUSTOM), "TFLite has no such operator")
    source = dict(enumerate(inputs)).get(_LIKE_OPERAND.get(op, 0))
    results = []
    for place, (name, given) in enumerate(zip(layer.outputs, stated, strict=True)):
        usual = "int32" if place and op in _WITH_INDICES else _RESULT_TYPES.get(op)
        dtype = (
            given.dtype if given.dtype is not None else np.dtype(usual) if usual else source and source.dtype
        )
        require(dtype is not None, "the type of its result cannot be inferred: give `dtype`")
        quantization = given.quantization
        if quantization is None and source and source.quantization and dtype == source.dtype and not usual:
            quantization = _fixed_quantization(op, source) or source.quantization
        shape = given.shape and tuple(dim if isinstance(dim, int) else None for dim in given.shape)
        results.append(TensorInfo(name, dtype if isinstance(dtype, np.dtype) else None, shape, quantization))
    return results


def _fixed_quantization(op: str, source: TensorInfo) -> Quantization | None:
    """Where the range of a result is known, the kernels take only the quantization that covers it."""
    assert source.dtype is not None
    limits = np.iinfo(source.dtype)
    if source.dtype == np.int16 and op in ("LOGISTIC", "SOFTMAX", "TANH"):
        return Quantization((2.0**-15,), (0,))
    scale, zero = {
        "LOGISTIC": (1 / 256, limits.min),
        "SOFTMAX": (1 / 256, limits.min),
        "TANH": (1 / 128, limits.min + 128),
        "L2_NORMALIZATION": (1 / 128, limits.min + 128),
        "LOG_SOFTMAX": (1 / 16, limits.max),
    }.get(op, (0.0, 0))
    return Quantization((scale,), (zero,)) if scale else None
