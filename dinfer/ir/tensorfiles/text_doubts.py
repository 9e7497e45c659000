"""Text that would give numbers, but perhaps not the ones that its author meant."""

import io
import math
import re
from typing import NamedTuple

from dinfer.errors import brief
from dinfer.ir.graph import TensorInfo
from dinfer.ir.tensorfiles.shapes import counted, describe
from dinfer.ir.tensorfiles.values import BadFile, DType, is_whole

_EMPTY_CELL = re.compile(rb'(?:^|[,;\[])(?:[ \t]|"")*[,;][ \t"\[]*[^\s,;"\[\]}]', re.MULTILINE)
_SEMICOLONS_TO_COMMAS = bytes.maketrans(b";", b",")
_WITH_COMMA = rb"[-+]?(?:\d{1,3}(?:[. ]\d{3})+,\d+|\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d+,\d+(?:[eE][-+]?\d+)?)"
_QUOTED_WITH_COMMA = re.compile(rb'" *(%s) *"' % _WITH_COMMA)
_CELL_WITH_COMMA = re.compile(rb"(?:^|;)[ \t\[]*(%s)[ \t\]]*(?=;|$)" % _WITH_COMMA, re.MULTILINE)
_DECIMAL_COMMA = re.compile(rb"[-+]?\d+,\d+(?:[eE][-+]?\d+)?")
_COMMA_AS_SEPARATOR = re.compile(rb",(?:(?<!\d,)|\d*[,.]|(?!\d))|\.(?!\d{3}[,.])")
_COLUMN_NUMBERS = re.compile(rb"\s*,?(0(?:[,;\t]\d+)+)\n")
VALUE = re.compile(rb'[^\s,;:"]+')
SAMPLE_BYTES = 1 << 20

_COMMA_ADVICE = "Write decimal points, and no commas inside a number"


class Header(NamedTuple):
    line: int
    cells: list[bytes]


def line_at(text: bytes, offset: int) -> int:
    return text.count(b"\n", 0, offset) + 1


def check_header(header: Header, text: bytes) -> None:
    first_row = text[:SAMPLE_BYTES].lstrip(b"\n")
    if not header.cells[0].strip(b'"') and re.match(rb'"?\d+"?[,;\t]', first_row):
        raise BadFile(
            "the first column has no name, so it seems to number the rows. Save the table without it "
            "(index=False in pandas)",
            header.line,
        )


def check_cells(text: bytes, dtype: DType) -> None:
    if b"," not in text and b";" not in text:
        return
    if b"," in text and (found := _number_with_comma(text, dtype)):
        raise _ambiguous(text, found)
    packed = text.translate(_SEMICOLONS_TO_COMMAS, b' \t"')  # a quick look, before the slow search
    suspect = packed.startswith(b",") or any(pair in packed for pair in (b",,", b"\n,", b"[,"))
    if suspect and (empty := _EMPTY_CELL.search(text)):
        raise BadFile("a value is missing before a separator", line_at(text, empty.end()))


def check_free_count(text: bytes, info: TensorInfo, dtype: DType, header: Header | None) -> None:
    """With a free dimension, a wrong reading may still have a count that fits."""
    if not is_whole(dtype):
        _check_fractions(text, info)
    if b"[" not in text and b"{" not in text:
        _check_rows_are_full(text, header)
        _check_row_width(text, info)


def _check_fractions(text: bytes, info: TensorInfo) -> None:
    sample = text[:SAMPLE_BYTES]
    if found := _possible_decimal_comma(sample):
        two_columns = all(_DECIMAL_COMMA.fullmatch(line) for line in sample.split()[:-1] or [found[0]])
        if not (two_columns and info.shape and info.shape[-1] == 2):
            raise _ambiguous(text, found, ", or give the shape with -s")
    if line := _column_numbers(sample):
        raise BadFile(
            "0, 1, ... may be a header or values. Start the line with #, or give the shape with -s",
            line,
        )


def _check_rows_are_full(text: bytes, header: Header | None) -> None:
    """An empty last cell looks like a trailing separator, until another row has a value there."""
    separator = next((each for each in (b";", b",", b"\t") if each in text), None)
    if separator is None:
        return
    packed = text.translate(None, b' "')
    gaps = (b"\t\n", b"\t\t", b"\n\t") if separator == b"\t" else (separator + b"\n",)
    if not (packed.strip(separator) != packed or any(gap in packed for gap in gaps)):
        return
    width = sum(bool(cell.strip(b' "')) for cell in header.cells) if header else 0
    short: dict[int, tuple[int, int]] = {}  # by the number of cells: the first such line, and its values
    for number, line in enumerate(io.BytesIO(text), 1):
        count = len(VALUE.findall(line))
        width = max(width, count)
        if 0 < count < (cells := line.count(separator) + 1):
            short.setdefault(cells, (number, count))
    if width in short:
        number, count = short[width]
        raise BadFile(f"a cell is empty: the row has {counted(count, 'value')} in {width} columns", number)


def _check_row_width(text: bytes, info: TensorInfo) -> None:
    """A table that lacks a column would otherwise be folded into fewer rows."""
    lines = text[:SAMPLE_BYTES].split(b"\n")[: -1 if len(text) > SAMPLE_BYTES else None]
    widths = [width for line in lines if (width := len(VALUE.findall(line)))]
    fixed = math.prod(dim for dim in info.shape or () if isinstance(dim, int))
    if len(widths) > 1 and len(set(widths)) == 1 and fixed % widths[0] and widths[0] % fixed:
        raise BadFile(
            f"has rows of {widths[0]:,} values, but {describe(info)} takes them in groups of {fixed:,}. "
            f"If that is meant, give the shape with -s"
        )


def reasons_for_surplus(text: bytes) -> list[str]:
    sample, reasons = text[:SAMPLE_BYTES], []
    if found := _possible_decimal_comma(sample):
        reasons.append(f"If {brief(found[0].decode(), 40)!r} has a decimal comma, write a point")
    if line := _column_numbers(sample):
        reasons.append(f"If line {line} numbers the columns, start it with #")
    return reasons


def _number_with_comma(text: bytes, dtype: DType) -> re.Match[bytes] | None:
    """One in quotes or between semicolons, or the first of a row that has nothing else."""
    if b'"' in text and (found := _QUOTED_WITH_COMMA.search(text)):
        return found
    if b";" in text and (found := _CELL_WITH_COMMA.search(text)):
        return found
    sample = text[:SAMPLE_BYTES]
    found = None if is_whole(dtype) else _possible_decimal_comma(sample)
    if found is None:
        return None
    row = sample[sample.rfind(b"\n", 0, found.start()) + 1 :].partition(b"\n")[0].split()
    return found if len(row) > 1 and all(map(_DECIMAL_COMMA.fullmatch, row)) else None


def _possible_decimal_comma(sample: bytes) -> re.Match[bytes] | None:
    """The first, if no number has a decimal point and every comma could be one."""
    if b"," not in sample or _COMMA_AS_SEPARATOR.search(sample):
        return None
    comma = sample.index(b",")
    return _DECIMAL_COMMA.search(sample, max(comma - 40, 0))


def _column_numbers(sample: bytes) -> int | None:
    """The line of a header as pandas writes it for unnamed columns, above rows of fractions."""
    found = _COLUMN_NUMBERS.match(sample)
    if found is None or b"." not in sample:
        return None
    cells = re.split(rb"[,;\t]", found[1])
    return line_at(sample, found.start(1)) if cells == [b"%d" % n for n in range(len(cells))] else None


def _ambiguous(text: bytes, found: re.Match[bytes], other_way: str = "") -> BadFile:
    number = brief(found[found.lastindex or 0].decode(), 40)
    return BadFile(
        f"{number!r} is ambiguous: one number with a decimal comma or thousands, or several. "
        f"{_COMMA_ADVICE}{other_way}",
        line_at(text, found.end()),
    )
