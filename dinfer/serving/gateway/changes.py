"""A mapping that is sent as its changes, so that a load costs little more with many models than with few."""

from collections.abc import Mapping
from typing import TypeVar

_T = TypeVar("_T")


def changes(old: Mapping[str, _T], new: Mapping[str, _T]) -> dict[str, _T | None]:
    """It has every key of `new`, with None where the value is as it was."""
    return {
        key: None if (was := old.get(key)) is value or was == value else value for key, value in new.items()
    }


def patched(old: Mapping[str, _T], changed: Mapping[str, _T | None]) -> dict[str, _T]:
    return {key: old[key] if value is None else value for key, value in changed.items()}
