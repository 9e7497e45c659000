"""Errors as models know them."""

from enum import IntEnum

from dinfer.errors import MAX_TEXT_BYTES, Error, brief, from_code


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class Code(IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


_STATUSES = {code: code.name for code in Code} | {
    Code.INVALID_ARG: "INVALID_ARGUMENT",
    Code.UNSUPPORTED: "UNIMPLEMENTED",
}
_CODES = {status: code for code, status in _STATUSES.items()} | dict.fromkeys(
    ("DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"), Code.UNAVAILABLE
)


class TritonError:
    """A response's error. It is not raised."""

    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = Code

    def __init__(self, message: str, code: int = Code.INTERNAL) -> None:
        self._message = message.decode(errors="replace") if isinstance(message, bytes) else str(message)
        self._code = Code(code)

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code

    def __str__(self) -> str:
        return self._message

    def __repr__(self) -> str:
        return f"TritonError({self._message!r}, {self._code.name})"


def for_model(error: Error) -> TritonError:
    return TritonError(str(error), _CODES.get(error.code, Code.INTERNAL))


def for_client(error: TritonError) -> Error:
    text = error.message().encode(errors="replace")
    return from_code(
        _STATUSES[error.code()], text.decode() if len(text) <= MAX_TEXT_BYTES else brief(error.message())
    )
