"""Names and sizes as people read them, in a terminal or a picture."""

_HEAD, _TAIL = 36, 23  # the characters that are kept of a long name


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
