"""The small text files beside a model."""

import re
from pathlib import Path

from dinfer.errors import ModelError
from dinfer.text import decode_text

MAX_BYTES = 16 << 20


def read_text(path: Path) -> str:
    """With Unix line ends, or a comment could run on over the lines after it."""
    try:
        if path.exists() and (not path.is_file() or path.stat().st_size > MAX_BYTES):
            raise ModelError(f"{path} must be a regular file of at most {MAX_BYTES} bytes.")
        return re.sub("\r\n?", "\n", decode_text(path.read_bytes(), path, ModelError))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
