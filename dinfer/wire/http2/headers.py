"""One connection's header blocks, decoded."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from hpack import Decoder, HPACKError, OversizedHeaderListError

from dinfer.wire.http2.frames import Code, Violation

MAX_HEADER_BYTES = 32 << 10
"""Beyond this a call is refused."""
MOST_DECODED_BYTES = 2 * MAX_HEADER_BYTES
"""Beyond this its connection is closed, since the table cannot be kept in step without decoding."""
_BLOCKS_KEPT, _LARGEST_KEPT, _MOST_FIELDS_KEPT = 64, 1024, 64
# Fields of one byte each, from the table. A change of its size after them is left for the decoder to refuse.
_INDEXED = re.compile(rb"[\x81-\xfe]{1,32}(?![\x20-\x3f])")

logging.getLogger("hpack").setLevel(logging.INFO)  # below that it logs every header, tokens too

Fields = Sequence[tuple[str, str]]
Meaning = TypeVar("Meaning")


class HeaderReader(Generic[Meaning]):
    """A client sends the same block with call after call. Until its table changes, that means the same."""

    def __init__(self, interpret: Callable[[Fields], Meaning]) -> None:
        self._interpret = interpret
        self._decoder = Decoder(MOST_DECODED_BYTES)
        self._start, self._start_fields = b"", list[tuple[str, str]]()
        self._known: dict[bytes, Meaning] = {}

    def read(self, block: bytes) -> Meaning:
        if (known := self._known.get(block)) is not None:
            return known
        table = self._decoder.header_table
        before, size = list(table.dynamic_entries), table.maxsize
        # Blocks that differ, as by their timeouts, mostly still start alike.
        start = indexed[0] if (indexed := _INDEXED.match(block)) else b""
        if start != self._start:
            self._start, self._start_fields = start, self._decode(start)
        fields = self._start_fields + self._decode(block[len(start) :])
        meaning = self._interpret(fields)
        if (before, size) != (list(table.dynamic_entries), table.maxsize) or len(self._known) >= _BLOCKS_KEPT:
            self._known.clear()
            self._start, self._start_fields = b"", []
        elif len(block) <= _LARGEST_KEPT and len(fields) <= _MOST_FIELDS_KEPT:
            self._known[block] = meaning
        return meaning

    def _decode(self, block: bytes) -> list[tuple[str, str]]:
        try:
            fields: Any = self._decoder.decode(block, raw=True)
        except OversizedHeaderListError:
            raise Violation(f"headers take over {MAX_HEADER_BYTES} bytes", Code.ENHANCE_YOUR_CALM) from None
        except HPACKError:
            raise Violation("headers cannot be decoded", Code.COMPRESSION_ERROR) from None
        return [(str(name, "latin-1"), str(value, "utf-8", "replace")) for name, value in fields]
