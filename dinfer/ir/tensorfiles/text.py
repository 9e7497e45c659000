"""Text as ExecuteNetwork reads it, and as people, NumPy and spreadsheets save it.

What is not a value is first blanked out, with line ends kept, so that an error can still name its line.
"""

import json
import logging
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from dinfer.errors import brief
from dinfer.ir.graph import Array, Shape, TensorInfo
from dinfer.ir.graph.strings import as_bytes, string_array
from dinfer.ir.tensorfiles import text_doubts as doubts
from dinfer.ir.tensorfiles.brackets import bracketed_shape, check_brackets
from dinfer.ir.tensorfiles.shapes import shape_for_count
from dinfer.ir.tensorfiles.text_writer import TYPE_NAME
from dinfer.ir.tensorfiles.values import BadFile, BadValue, DoesNotFit, DType, parse, parse_plain

_SEPARATORS = b' \t\n\v\f,;:[]{}"'
_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))
_SEPARATOR = re.compile(b"[%s]" % re.escape(_SEPARATORS))
_CHUNK_BYTES = 1 << 20

_OUTPUT_HEADING = re.compile(rb"[^\n]{0,4096}, (?:%s) :(?: |$)" % TYPE_NAME, re.MULTILINE)
_CONSOLE_HEADING = re.compile(rb"\s*[A-Za-z_][^\s,;]{0,4096}: ")
_COMMENT = re.compile(rb"#(?<![^\s,;\]]#)(?!N/A|[A-Z/0]+[!?]|#+[,;\t])[^\n]*")  # not a spreadsheet's #REF!
_ARRAY_CALL = re.compile(rb"\s*(?:(?:np|numpy|torch)\.)?(?:array|tensor)\(")
_ARRAY_END = re.compile(rb"(?:,\s*(?:shape=\([\d, ]*\)|dtype=[\w.]+))*\)\s*\Z")
_SCALAR_CALL = re.compile(rb"np\.[a-z]+\d+\(([^()\n]*)\)")
_FIRST_LINE = re.compile(rb"[\s,;]*?^(?:sep=.\n)?([^\n]*[^\s,;][^\n]*)", re.MULTILINE)
_VALUE_LIKE = re.compile(
    rb"[^A-Za-z_\x80-\xff]*\d|\xe2\x88\x92|\W*(?:nan|inf|infinity|true|false|na|n/a|null|none)\W*$", re.I
)

_log = logging.getLogger(__name__)


def read_text(
    data: bytes, label: str, info: TensorInfo, dtype: DType, typical: Shape | None, advice: str
) -> Array:
    """`data` is UTF-8. `advice` is added to the error for a number that an integer type cannot hold."""
    text = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
    heading = _OUTPUT_HEADING.match(text)
    if dtype.hasobject:
        strings = _quoted_strings(text[heading.end() :]) if heading else text.splitlines()
        return string_array(strings, shape_for_count(len(strings), info, typical))
    text, header = (text[heading.end() :], None) if heading else _without_decoration(text)
    if header is not None:
        doubts.check_header(header, text)
    doubts.check_cells(text, dtype)
    values = _values(text, dtype, advice)
    stated = bracketed_shape(text, values.size)
    try:
        shape = stated if stated and info.admits(stated) else shape_for_count(values.size, info, typical)
    except BadFile as error:
        raise BadFile(f"{error}{_explain_count(text, values.size, info, header)}") from None
    check_brackets(text, stated, shape, info)
    if info.static_shape is None:
        doubts.check_free_count(text, info, dtype, header)
    if header is not None:
        _log.warning("%s: line %d is taken as a header. Columns count in their order.", label, header.line)
    return values.reshape(shape)


def _without_decoration(text: bytes) -> tuple[bytes, doubts.Header | None]:
    if b"#" in text:
        text = _COMMENT.sub(b"", text)
    if b"(" in text:
        text = _SCALAR_CALL.sub(rb"\1", text)
        if (call := _ARRAY_CALL.match(text)) and (end := _ARRAY_END.search(text, max(len(text) - 200, 0))):
            return _without_start(text[: end.start()], call.end()), None
    first = _FIRST_LINE.match(text)
    if first is None:
        return text, None
    if (name := _CONSOLE_HEADING.match(text)) and not _VALUE_LIKE.match(name[0]):
        return _without_start(text, name.end()), None
    line = first[1][: 1 << 20]
    cells = re.split(rb"[,;\t]" if re.search(rb"[,;\t]", line) else rb" ", line)
    if any(_VALUE_LIKE.match(cell) for cell in cells) or not re.search(rb"[A-Za-z\x80-\xff]", line):
        return _without_start(text, first.start(1)), None
    return _without_start(text, first.end()), doubts.Header(doubts.line_at(text, first.end()), cells)


def _without_start(text: bytes, end: int) -> bytes:
    return b"\n" * text.count(b"\n", 0, end) + text[end:] if end else text


def _chunks(text: bytes) -> Iterator[tuple[int, bytes]]:
    """With their offsets, and with spaces for separators. A whole file's tokens would fill the memory."""
    start = 0
    while start < len(text):
        cut = _SEPARATOR.search(text, start + _CHUNK_BYTES)
        end = cut.end() if cut else len(text)
        yield start, text[start:end].translate(_TO_SPACES)
        start = end


def _values(text: bytes, dtype: DType, advice: str) -> Array:
    parts = [np.empty(0, dtype)]
    for offset, chunk in _chunks(text):
        if (plain := parse_plain(chunk, dtype)) is not None:
            parts.append(plain)
            continue
        tokens = chunk.split()
        try:
            parts.append(parse(tokens, dtype))
        except BadValue as error:
            token = tokens[error.index]
            problem = f"{brief(token.decode(), 40)!r} {error}"
            if token == b"...":
                problem = "'...' stands for values that were not printed; save the array with numpy.save"
            elif isinstance(error, DoesNotFit):
                problem += advice
            elif not offset and not error.index:
                problem += ". One header line is allowed; start any other line of words with #"
            raise BadFile(problem, doubts.line_at(text, offset + _start(chunk, error.index))) from None
    return np.concatenate(parts)


def _start(chunk: bytes, index: int) -> int:
    return next(islice(re.finditer(rb"[^ ]+", chunk), index, None)).start()


def _line_of_value(text: bytes, index: int) -> int:
    for offset, chunk in _chunks(text):
        count = len(chunk.split())
        if index < count:
            return doubts.line_at(text, offset + _start(chunk, index))
        index -= count
    raise IndexError(index)


def _explain_count(text: bytes, count: int, info: TensorInfo, header: doubts.Header | None) -> str:
    expected = None if info.static_shape is None else int(np.prod(info.static_shape))
    notes = []
    if expected is not None and count > expected:
        notes.append(f"The first one too many is on line {_line_of_value(text, expected)}")
    elif count:
        notes.append(f"The last one is on line {_line_of_value(text, count - 1)}")
    if header is not None:
        notes.append(f"Line {header.line} is taken as a header")
    if expected is None or count > expected:
        notes += doubts.reasons_for_surplus(text)
    return "".join(f". {note}" for note in notes)


def _quoted_strings(text: bytes) -> list[bytes]:
    try:
        strings = json.loads(f"[{text.decode()}]")
        return [as_bytes(string) for string in strings]
    except Exception:
        raise BadFile("expected strings in double quotes, with commas between them", 1) from None
