"""One connection's header blocks, decoded."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from hpack import Decoder, HPACKError, OversizedHeaderListError

from dinfer.wire.http2.frames import Code, Violation

MAX_HEADER_BYTES = 32 << 10
_BLOCKS_KEPT, _LARGEST_KEPT = 64, 1024

Fields = Sequence[tuple[str, str]]
Meaning = TypeVar("Meaning")


class HeaderReader(Generic[Meaning]):
    """A client sends the same block with call after call. Until its table changes, that means the same."""

    def __init__(self, interpret: Callable[[Fields], Meaning]) -> None:
        self._interpret = interpret
        self._decoder = Decoder(MAX_HEADER_BYTES)
        self._known: dict[bytes, Meaning] = {}

    def read(self, block: bytes) -> Meaning:
        if (known := self._known.get(block)) is not None:
            return known
        table = self._decoder.header_table
        before, size = list(table.dynamic_entries), table.maxsize
        try:
            fields = self._decoder.decode(block, raw=True)
        except OversizedHeaderListError:
            raise Violation(f"headers take over {MAX_HEADER_BYTES} bytes", Code.ENHANCE_YOUR_CALM) from None
        except HPACKError:
            raise Violation("headers cannot be decoded", Code.COMPRESSION_ERROR) from None
        meaning = self._interpret([(_text(name), _text(value)) for name, value in fields])
        if (before, size) != (list(table.dynamic_entries), table.maxsize) or len(self._known) >= _BLOCKS_KEPT:
            self._known.clear()
        elif len(block) <= _LARGEST_KEPT:
            self._known[block] = meaning
        return meaning


def _text(value: bytes | str) -> str:
    return value if isinstance(value, str) else str(value, "utf-8", "replace")
