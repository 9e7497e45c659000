"""Bearer tokens. One never comes from an argument, which others can see."""

import contextlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path

from dinfer.errors import UsageError
from dinfer.runtime.wire.address import is_loopback
from dinfer.text import decode_text

VARIABLE, CONTROL_VARIABLE = "DINFER_TOKEN", "DINFER_CONTROL_TOKEN"


def new_token() -> str:
    return secrets.token_urlsafe(32)


def carries(authorization: str, token: str) -> bool:
    """In a time that tells nothing of the token."""
    scheme, _, given = authorization.partition(" ")
    return hmac.compare_digest(given.encode(errors="replace"), token.encode()) and scheme.lower() == "bearer"


def control_token(file: Path | None = None) -> str | None:
    """What control calls and standalone workers demand."""
    return configured_token(file, CONTROL_VARIABLE)


def standalone_token(control: str | None, clients: str | None, host: str, who: str, flag: str) -> str:
    """The token of standalone workers, for a server or a worker that listens on `host`.

    Its holder can run any model on a worker, so it is never the clients'. `flag` names the file of `control`.
    """
    advice = f"set {CONTROL_VARIABLE}, or give {flag}"
    if control is None and not is_loopback(host):
        raise UsageError(f"On {host}, {who} needs a control token, which clients must not have: {advice}.")
    if (token := control or user_token()) == clients:
        raise UsageError(
            f"The clients' token would open the workers, so {who} needs a separate control token: {advice}."
        )
    return token


def configured_token(file: Path | None = None, variable: str = VARIABLE) -> str | None:
    """The token in `file`, or else in the environment."""
    if file is not None:
        try:
            return checked(decode_text(file.read_bytes(), file, UsageError).strip(), str(file))
        except OSError as error:
            raise UsageError(f"Cannot read the token file {file}: {error.strerror}.") from None
    token = os.environ.get(variable, "").strip()
    return checked(token, variable) if token else None


def user_token() -> str:
    """A token private to this user and made at first use, so that their workers on one machine just work."""
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "dinfer" / "token"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with (
                tempfile.NamedTemporaryFile("w", dir=path.parent) as draft,
                contextlib.suppress(FileExistsError),
            ):
                draft.write(new_token())
                draft.flush()
                os.link(draft.name, path)  # whole or not at all, and the first of two racing processes wins
    except OSError as error:
        raise UsageError(
            f"Cannot keep a token in {path} ({error.strerror}); set {CONTROL_VARIABLE}."
        ) from None
    return configured_token(path) or ""


def checked(token: str, source: str) -> str:
    if not token or not token.isascii() or not token.isprintable():
        raise UsageError(f"The token in {source} must be one line of printable ASCII.")
    return token
