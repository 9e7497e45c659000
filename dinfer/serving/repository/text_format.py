"""Protobuf's text format, read with no schema, so that every field that is not used can be named."""

import re
from typing import TypeAlias

from google.protobuf.text_format import ParseError, Tokenizer

Fields: TypeAlias = dict[str, list["Fields | str"]]
"""The values of each field. A scalar is its text."""

_DEEPEST = 32


def parse_fields(text: str) -> Fields:
    """Raises ParseError, which gives the line and the column."""
    return _fields(Tokenizer(text.split("\n")), None, 0)


def _fields(tokens: Tokenizer, end: str | None, depth: int) -> Fields:
    if depth > _DEEPEST:
        raise ParseError("it is nested too deeply")
    fields: Fields = {}
    while not (tokens.AtEnd() if end is None else tokens.TryConsume(end)):
        if tokens.AtEnd():
            raise ParseError(f"it ends before a closing {end}")
        values = fields.setdefault(tokens.ConsumeIdentifier(), [])
        tokens.TryConsume(":")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(_value(tokens, depth))
                tokens.TryConsume(",")
        else:
            values.append(_value(tokens, depth))
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return fields


def _value(tokens: Tokenizer, depth: int) -> "Fields | str":
    for start, end in ("{}", "<>"):
        if tokens.TryConsume(start):
            return _fields(tokens, end, depth + 1)
    if tokens.token.startswith(("'", '"')):
        return str(tokens.ConsumeString())
    if not re.fullmatch(r"[\w.+-]+", scalar := tokens.token):
        raise tokens.ParseError("Expected a value.")  # type: ignore[arg-type]
    tokens.NextToken()
    return str(scalar)
