"""The kinds of value that options take: their limits, and how flags and YAML files spell them."""

import math
import operator
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dinfer.errors import UsageError
from dinfer.formatting import format_bytes, parse_size


class Unsuited(Exception):
    """Whoever catches it knows what the user called the option, and makes a sentence of it."""

    def __init__(self, expected: str, value: object) -> None:
        is_short = isinstance(value, str | int | float | None) or _is_flat(value)
        given = repr(value)[:80] if is_short else f"this {type(value).__name__}"
        super().__init__(f"{expected}, not {given}")


def _is_flat(value: object) -> bool:
    """With YAML's aliases, a short file can hold nested lists that would take for ever to print."""
    return isinstance(value, list | tuple) and all(isinstance(item, str | int | float) for item in value)


def _same(value: Any) -> Any:
    return value


@dataclass(frozen=True, kw_only=True)
class Kind:
    expected: str
    """It completes "The option must be"."""
    convert: Callable[[Any], Any]
    """From what Python gives to what dinfer uses. It raises a TypeError or ValueError if that is unfit."""
    flag_type: Any = str
    """What the command line's parser is to make of the text. None if no flag can spell the value."""
    metavar: str | None = None
    from_flag: Callable[[Any], Any] = _same
    to_flag: Callable[[Any], Any] = _same
    in_yaml: Callable[[Any], bool] | None = None
    """A file must have the very type, where Python may give one like it. None if no file can spell it."""
    from_yaml: Callable[[Any], Any] = _same

    @property
    def is_plain(self) -> bool:
        """Whether a flag spells it as Python does."""
        return self.from_flag is _same

    def check(self, value: Any) -> Any:
        try:
            return self.convert(value)
        except (TypeError, ValueError, OverflowError):
            raise Unsuited(self.expected, value) from None

    def read_yaml(self, value: Any) -> Any:
        if self.in_yaml is None or not self.in_yaml(value):
            raise Unsuited(self.expected, value)
        return self.check(self.from_yaml(value))


def _only(admits: Callable[[Any], bool], convert: Callable[[Any], Any] = _same) -> Callable[[Any], Any]:
    def checked(value: Any) -> Any:
        if not admits(value := convert(value)):
            raise ValueError
        return value

    return checked


def _exactly(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _list_of(item: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is list and all(type(each) is item for each in value)


def _dict_of(admits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: type(value) is dict and all(type(k) is str and admits(v) for k, v in value.items())


# Single values


def _switch(value: Any) -> bool:
    if isinstance(value, str | bytes):  # "false", as from a variable, would turn it on
        raise TypeError
    return bool(value)


SWITCH = Kind(expected="true or false", convert=_switch, flag_type=bool, in_yaml=_exactly(bool))
OBJECT = Kind(expected="an object", convert=_same, flag_type=None)


def text(expected: str, metavar: str) -> Kind:
    is_text = _only(lambda value: isinstance(value, str))
    return Kind(expected=expected, convert=is_text, metavar=metavar, in_yaml=_exactly(str))


NAME = text("a name", "NAME")
ADDRESS = text("an address", "ADDRESS")
IDENTIFIER = replace(
    text("a name of letters, digits, _, - and .", "NAME"),
    convert=_only(lambda value: bool(re.fullmatch(r"\w[\w.-]*", value))),
)


def one_of(*words: str) -> Kind:
    return replace(text(" or ".join(words), "|".join(words)), convert=_only(words.__contains__))


FILE = Kind(
    expected="a path",
    convert=_only(lambda value: isinstance(value, str | os.PathLike)),
    flag_type=Path,
    metavar="FILE",
    in_yaml=_exactly(str),
)
FOLDER = replace(FILE, metavar="FOLDER")


def count(most: float = math.inf) -> Kind:
    def convert(value: Any) -> int:
        if (whole := operator.index(value)) < 1:
            raise ValueError
        if whole > most:
            raise Unsuited(f"at most {most}", value)
        return int(whole)

    expected = "a whole number of 1 or more"
    return Kind(expected=expected, convert=convert, flag_type=int, metavar="N", in_yaml=_exactly(int))


COUNT = count(2**63 - 1)
SMALL_COUNT = count(2**31 - 1)  # for what is sent in 32 bits


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except UsageError:
        raise Unsuited("a size such as 64MiB or 1GiB", text) from None


SIZE = Kind(
    expected="a size of 1 byte or more",
    convert=COUNT.convert,
    metavar="SIZE",
    from_flag=_size,
    to_flag=lambda size: format_bytes(size).replace(" ", ""),
    in_yaml=_exactly(int, str),
    from_yaml=lambda value: _size(value) if isinstance(value, str) else value,
)
PORT = Kind(
    expected="a number from 0 to 65535",
    # An int's subclass may say that the port is only the usual one.
    convert=_only(
        lambda port: 0 <= port <= 65535, lambda port: port if isinstance(port, int) else operator.index(port)
    ),
    flag_type=int,
    metavar="PORT",
)
PORT_OR_NONE = replace(PORT, convert=lambda port: None if port is None else PORT.convert(port))


def number(expected: str, admits: Callable[[float], bool], metavar: str = "SECONDS") -> Kind:
    return Kind(
        expected=expected,
        convert=_only(admits, lambda value: float(+value)),  # the plus refuses text
        flag_type=float,
        metavar=metavar,
        to_flag=lambda value: int(value) if value.is_integer() else value,
        in_yaml=_exactly(int, float),
    )


# Several values


def _names(value: Any) -> str | list[str]:
    if isinstance(value, str):
        return value
    names = list(value or ())
    if not all(isinstance(name, str) for name in names):
        raise TypeError
    return names


NAMES = Kind(
    expected="a list of names",
    convert=_names,
    flag_type=list[str],
    metavar="A,B",
    in_yaml=lambda value: type(value) is str or _list_of(str)(value),
)
MODELS = replace(NAMES, metavar="NAME")
ADDRESSES = replace(NAMES, expected="a list of addresses", metavar="HOST:PORT", to_flag=lambda _: None)


def _count_or_range(value: Any) -> int | tuple[int | None, int | None]:
    if not isinstance(value, tuple | list):
        return int(SMALL_COUNT.convert(value))
    least, most = (None if each is None else SMALL_COUNT.convert(each) for each in value)
    return least, most


def _parse_range(text: str) -> int | tuple[int, int]:
    if (match := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", text)) is None:
        raise Unsuited("N or MIN:MAX", text)
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


COUNT_OR_RANGE = Kind(
    expected="a whole number of 1 or more, or the least and the most as in [1, 4]",
    convert=_count_or_range,
    metavar="N|MIN:MAX",
    from_flag=_parse_range,
    in_yaml=lambda value: type(value) is int or _list_of(int)(value),
)


def _samples(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, Mapping | list | tuple):
        raise TypeError
    return (value,) if isinstance(value, Mapping) else tuple(value)


SAMPLES = Kind(expected="a list of inputs by name", convert=_samples, flag_type=None)


# Mappings. Their keys name backends and inputs, and are checked where those are known.


def _mapping(
    example: str,
    metavar: str,
    entry: str,
    parse: Callable[[str], Any] = _same,
    *,
    in_yaml: Callable[[Any], bool],
    admits: Callable[[Any], bool] = lambda _: True,
    first_counts: bool = False,
    such_as: str = "",
) -> Kind:
    """Its flag is given once for each key. `entry` is a pattern with groups for the key and the value."""

    def convert(value: Any) -> dict[str, Any]:
        if not isinstance(value := value or {}, Mapping):
            raise TypeError
        if not all(isinstance(key, str) and admits(item) for key, item in value.items()):
            raise TypeError
        return dict(value)

    def from_flag(texts: list[str]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for text in texts:
            try:
                ((key, value),) = re.findall(rf"\A{entry}\Z", text, re.DOTALL)
                if not (first_counts and key in found):
                    found[key] = parse(value)
            except ValueError:
                raise Unsuited(f"{metavar}, such as {such_as}" if such_as else metavar, text) from None
        return found

    return Kind(
        expected=f"a mapping such as {example}",
        convert=convert,
        flag_type=list[str],
        metavar=metavar,
        from_flag=from_flag,
        in_yaml=_dict_of(in_yaml),
    )


def _is_backend_option(value: Any) -> bool:
    return isinstance(value, str | int | float) or _list_of(str)(value)


def _flat(options: Mapping[str, Any]) -> dict[str, Any]:
    """`mock: {layer_ms: 5}` is as good as `mock.layer_ms: 5`."""
    flat: dict[str, Any] = {}
    for key, value in options.items():
        flat |= {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
    return flat


BACKEND_OPTIONS = replace(
    _mapping(
        "{'mock.layer_ms': 5}",
        "BACKEND.KEY=VALUE",
        r"([^=]+)=(.*)",
        in_yaml=lambda value: _is_backend_option(value) or _dict_of(_is_backend_option)(value),
    ),
    from_yaml=_flat,
)
SHAPES = _mapping(
    "{'input': [1, 128]}",
    "NAME=1,128",
    r"(.+)=\s*([0-9]+(?:\s*[,x]\s*[0-9]+)*)",
    lambda sizes: tuple(map(int, re.split("[,x]", sizes))),
    in_yaml=_list_of(int),
)
PINS = _mapping(
    "{'Conv*': 'mock'}",
    "PATTERN=BACKEND",
    r"(.+)=([^=]+)",
    in_yaml=_exactly(str),
    admits=lambda backend: isinstance(backend, str),
    first_counts=True,
    such_as="'conv*=mock'",
)
RESOURCES = _mapping(
    "{'mock.npu': 1}",
    "BACKEND.NAME=AMOUNT",
    r"(.+)=([^=]+)",
    float,
    such_as="mock.npu=1",
    in_yaml=lambda amount: type(amount) in (int, float) and amount >= 0,
)
