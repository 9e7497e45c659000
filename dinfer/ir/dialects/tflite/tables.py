"""Any table of the TFLite schema as plain data, and back. The schema is the one that LiteRT ships."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

__all__ = [
    "enum_names",
    "from_fields",
    "from_plain",
    "items",
    "options_table",
    "schema",
    "to_fields",
    "to_plain",
]

_TABLE = "$table"
# Most operators have a table of options that is named after them.
_NAMED_OPTIONS = {
    name.removesuffix("Options").upper(): name
    for union in (schema.BuiltinOptions, schema.BuiltinOptions2)
    for name in vars(union)
    if name.endswith("Options")
}
_SHARED_OPTIONS = {
    op: table
    for table, ops in {
        "Conv3DOptions": "CONV_3D_TRANSPOSE",
        "L2NormOptions": "L2_NORMALIZATION",
        "Pool2DOptions": "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
        "RandomOptions": "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM",
        "ReducerOptions": "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
        "SequenceRNNOptions": "UNIDIRECTIONAL_SEQUENCE_RNN",
    }.items()
    for op in ops.split()
}


@cache
def enum_names(enum: type) -> Mapping[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


def options_table(op_type: str) -> str | None:
    """The only table from which LiteRT reads that operator's options."""
    return _SHARED_OPTIONS.get(op_type) or _NAMED_OPTIONS.get(op_type.replace("_", ""))


def items(vector: Any) -> list[Any]:
    """A vector's elements. The schema's classes give None, a list or an array."""
    if vector is None:
        return []
    return list(vector.tolist() if isinstance(vector, np.ndarray) else vector)


def to_fields(table: Any) -> dict[str, Any]:
    """A table's fields under their names in the schema (`stride_w`). Vectors become tuples."""
    return {_snake_case(key): to_plain(value) for key, value in vars(table).items() if value is not None}


def from_fields(table_name: str, fields: Mapping[str, Any]) -> Any:
    table = getattr(schema, f"{table_name}T")()
    for key in vars(table):
        if _snake_case(key) in fields:
            setattr(table, key, from_plain(fields[_snake_case(key)]))
    return table


def to_plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return tuple(value.tolist())
    if isinstance(value, list):
        return tuple(map(to_plain, value))
    if hasattr(value, "Pack"):
        return {_TABLE: type(value).__name__.removesuffix("T"), **to_fields(value)}
    return value


def from_plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(from_plain, value))
    return from_fields(value[_TABLE], value) if isinstance(value, Mapping) else value


@cache
def _snake_case(name: str) -> str:
    return re.sub(r"([A-Z])", r"_\1", name).lower()
