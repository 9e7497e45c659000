"""From the bytes of a user's file to its text."""

import webencodings

from dinfer.errors import Error


def decode_text(data: bytes, source: object, error: type[Error], advice: str = "Save it as UTF-8") -> str:
    """UTF-8, or what a byte-order mark says. Anything else is an `error` that names `source`."""
    try:
        text: str = webencodings.decode(data, webencodings.UTF8, errors="strict")[0]
    except UnicodeDecodeError as bad:
        encoding, line = bad.encoding.upper(), bad.object.count(b"\n", 0, bad.start) + 1
        raise error(f"{source} is not {encoding} text: line {line} does not decode. {advice}.") from None
    if "\0" in text:
        raise error(f"{source} is not UTF-8 text: it has NUL bytes. {advice}.")
    return text
