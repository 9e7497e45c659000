"""Every error that dinfer raises. `code` is the gRPC status that it travels as."""

import errno
import socket
from collections.abc import Iterable, Mapping

# A longer text would overflow gRPC's trailers, and the status code would be lost with it.
MAX_TEXT_BYTES = 1500


class Error(Exception):
    """The base of every error that dinfer raises."""

    code = "INTERNAL"


class UsageError(Error):
    """An argument or option is wrong."""

    code = "INVALID_ARGUMENT"


class InputError(Error):
    """A request's tensors do not suit the model. Trying again cannot help."""

    code = "INVALID_ARGUMENT"


class ModelError(Error):
    """A model cannot be read, is invalid, or cannot be planned."""

    code = "FAILED_PRECONDITION"


class BackendError(Error):
    """A backend failed to compile or run a subgraph, and would again. The partition moves to the next one."""


class LayersFailed(BackendError):
    """Raised by `compile` for layers that it cannot take after all. They are assigned again without it."""

    def __init__(self, reasons: Mapping[str, str], backend: str = "", model: str = "") -> None:
        super().__init__(reasons, backend, model)
        self.reasons, self.backend, self.model = reasons, backend, model

    def __str__(self) -> str:
        reason = next(iter(self.reasons.values()), "")
        return f"{self.backend or 'The backend'} failed to compile {listing(self.reasons, 5)}: {reason}"


class IncompatibleError(Error):
    """Two processes have no protocol version in common."""

    code = "FAILED_PRECONDITION"


class ForbiddenError(Error):
    code = "PERMISSION_DENIED"


class NotFoundError(Error):
    code = "NOT_FOUND"


class UnavailableError(Error):
    code = "UNAVAILABLE"


class TransientError(UnavailableError):
    """A backend failed for now, as a busy device does. The run is tried again, on another replica if any."""


class LimitError(Error):
    code = "RESOURCE_EXHAUSTED"


class TooLargeError(LimitError):
    """A request or its answer is over a limit, and so would be again."""


class DeadlineError(Error):
    code = "DEADLINE_EXCEEDED"


class TokenError(Error):
    code = "UNAUTHENTICATED"


class UnimplementedError(Error):
    code = "UNIMPLEMENTED"


_BY_CODE = {
    kind.code: kind
    for kind in (
        InputError,
        ModelError,
        BackendError,
        NotFoundError,
        UnavailableError,
        LimitError,
        DeadlineError,
        TokenError,
        UnimplementedError,
    )
}


def from_code(code: str, message: str) -> Error:
    """The error that another process reported."""
    error = _BY_CODE.get(code, Error)(message)
    error.code = code
    return error


def is_out_of_room(problem: Exception) -> bool:
    return isinstance(problem, OSError) and problem.errno in (errno.ENOSPC, errno.EDQUOT)


def as_error(problem: Exception) -> Error:
    """For a caller that takes only dinfer's own errors."""
    if isinstance(problem, Error):
        return problem
    error = Error(f"{type(problem).__name__}: {brief(problem)}" if str(problem) else repr(problem))
    if is_out_of_room(problem):
        where = f"The disk on {socket.gethostname()} is full"
        error = UnavailableError(f"{where}. TMPDIR must name a folder with room for copies of the weights.")
    error.__cause__ = problem
    return error


def brief(problem: object, limit: int = MAX_TEXT_BYTES) -> str:
    """`problem` as one line of at most about `limit` bytes."""
    text = " ".join(str(problem).split()) or type(problem).__name__
    encoded = text.encode(errors="replace")
    return encoded[:limit].decode(errors="ignore") + ("..." if len(encoded) > limit else "")


def listing(names: Iterable[str], most: int = 12) -> str:
    """Names for a message: quoted, so that odd characters stay visible text."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return (", ".join(quoted[:most]) or "none") + more
