"""What a file's TFLITE_METADATA says of its inputs.

LiteRT ships no classes for this flatbuffer, so its few fields are read by their slots in tflite-support's
metadata_schema.fbs.
"""

import math
import struct
from collections.abc import Iterator

from flatbuffers import number_types
from flatbuffers.table import Table

from dinfer.ir.graph import Normalization

NAME = b"TFLITE_METADATA"

_IDENTIFIER = b"M001"
_SUBGRAPHS = 3  # of ModelMetadata
_INPUTS = 2  # of SubGraphMetadata
_PROCESS_UNITS = 4  # of TensorMetadata
_OPTIONS_TYPE, _OPTIONS = 0, 1  # of ProcessUnit
_MEAN, _STD = 0, 1  # of NormalizationOptions
_NORMALIZATION_OPTIONS = 1  # in the union ProcessUnitOptions


def input_normalizations(metadata: bytes, subgraph: int, inputs: int) -> list[Normalization | None]:
    """One for each input of the subgraph. Damage is no error, since a model runs without its metadata."""
    try:
        if metadata[4:8] != _IDENTIFIER:
            raise ValueError
        subgraphs = list(_tables(_table_at(metadata, 0), _SUBGRAPHS))
        described = list(_tables(subgraphs[subgraph], _INPUTS)) if subgraph < len(subgraphs) else []
        if described and len(described) != inputs:  # only their order tells which is which
            raise ValueError
        return list(map(_normalization, described)) or [None] * inputs
    except (ValueError, TypeError, struct.error):
        return [Normalization.damaged()] * inputs


def _normalization(tensor: Table) -> Normalization | None:
    for unit in _tables(tensor, _PROCESS_UNITS):
        kind, place = _field(unit, _OPTIONS_TYPE), _field(unit, _OPTIONS)
        if kind and place and unit.Get(number_types.Uint8Flags, unit.Pos + kind) == _NORMALIZATION_OPTIONS:
            options = _table_at(unit.Bytes, unit.Pos + place)
            mean, std = _floats(options, _MEAN), _floats(options, _STD)
            is_sound = mean and std and all(map(math.isfinite, mean + std)) and 0 not in std
            return Normalization(mean=mean, std=std) if is_sound else Normalization.damaged()
    return None


def _table_at(data: bytes, pointer: int) -> Table:
    return Table(data, Table(data, 0).Indirect(pointer))


def _field(table: Table, slot: int) -> int:
    """Its offset in the table, or 0 if it is absent."""
    return int(table.Offset(4 + 2 * slot))


def _tables(table: Table, slot: int) -> Iterator[Table]:
    if field := _field(table, slot):
        for index in range(table.VectorLen(field)):
            yield _table_at(table.Bytes, table.Vector(field) + 4 * index)


def _floats(table: Table, slot: int) -> tuple[float, ...]:
    field = _field(table, slot)
    return tuple(table.GetVectorAsNumpy(number_types.Float32Flags, field).tolist()) if field else ()
