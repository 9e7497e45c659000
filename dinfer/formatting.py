"""Names and sizes as people read and write them."""

import re

from dinfer.errors import UsageError

_HEAD, _TAIL = 36, 23  # the characters that are kept of a long name
_SIZE_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def printable(value: object) -> str:
    """Control characters, and those that reorder or hide text, become escapes."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shortened(name: str) -> str:
    """Exported names can run to hundreds of characters, and differ near either end."""
    return name if len(name) <= _HEAD + 1 + _TAIL else f"{name[:_HEAD]}…{name[-_TAIL:]}"


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} GiB"


def parse_size(text: str) -> int:
    """64MiB and 64M are powers of 1024; 64MB is a power of 1000."""
    match = re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]+)?)\s*([kmgt]?)(i?b?)", text.strip().lower())
    if match is None:
        raise UsageError(f"{text!r} is not a size; expected one such as 64MiB or 1GiB.")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** _SIZE_UNITS[match[2]])


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
