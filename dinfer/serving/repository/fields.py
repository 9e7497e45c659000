"""Takes typed values out of a config's fields. Each raises a ValueError or a ParseError for a wrong one."""

from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.text_format import ParseBool

from dinfer.runtime.wire.datatypes import CONFIG_TYPES
from dinfer.serving.gateway.contract import Sizes
from dinfer.serving.repository.entries import DEEPEST
from dinfer.serving.repository.text_format import Fields

_DTYPES = {name: dtype for dtype, name in CONFIG_TYPES.items()}


def take_messages(fields: Fields, key: str) -> list[Fields]:
    messages = [value for value in fields.get(key, ()) if isinstance(value, dict)]
    if len(messages) < len(fields.get(key, ())):
        raise ValueError(f"{key} takes fields in braces")
    for message in messages:
        message.setdefault("", [])  # marks it as read, even if it is empty
    return messages


def take_texts(fields: Fields, key: str) -> list[str]:
    values = fields.pop(key, [])
    texts = [value for value in values if isinstance(value, str)]
    if len(texts) < len(values):
        raise ValueError(f"{key} takes a value, not fields")
    return texts


def take_text(fields: Fields, key: str) -> str:
    first, *others = take_texts(fields, key) or [""]
    if others:
        raise ValueError(f"{key} is given twice")
    return first


def take_numbers(fields: Fields, key: str) -> tuple[int, ...]:
    return tuple(_whole(key, text) for text in take_texts(fields, key))


def take_sizes(fields: Fields, key: str) -> Sizes:
    return tuple(None if text == "-1" else _whole(key, text) for text in take_texts(fields, key))


def take_flag(fields: Fields, key: str) -> bool:
    return bool(ParseBool(take_text(fields, key) or "false"))


def take_number(fields: Fields, key: str) -> int:
    return _whole(key, take_text(fields, key) or "0")


def take_dtype(fields: Fields, tensor: str) -> np.dtype[Any] | None:
    data_type = take_text(fields, "data_type")
    if data_type and data_type not in _DTYPES:
        raise ValueError(f"the data_type {data_type[:40]!r} of {tensor[:200]!r} is unknown")
    return _DTYPES.get(data_type)


def _whole(key: str, text: str) -> int:
    most = 2**31 if "size" in key else 2**63
    if not (text.isascii() and text.isdigit() and int(text) < most):
        raise ValueError(f"{key} takes a whole number from 0 to {most - 1}, not {text[:40]!r}")
    return int(text)


def within(file_name: str) -> str:
    """Only among the files that a scan sees, since those are the ones whose links are checked."""
    parts = Path(file_name).parts
    if Path(file_name).is_absolute() or ".." in parts or "\0" in file_name:
        raise ValueError(f"{file_name!r} is outside the model's folder")
    if not 0 < len(parts) < DEEPEST or any(part.startswith(".") for part in parts):
        raise ValueError(f"{file_name!r} is hidden, or lies too deep in the model's folder")
    return file_name
