"""The token that a deployment's workers demand. It never comes from an argument, which others can see."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from dinfer.errors import UsageError

VARIABLE = "DINFER_TOKEN"


def new_token() -> str:
    return secrets.token_urlsafe(32)


def configured_token(file: Path | None = None) -> str | None:
    """The token in `file`, or else in the environment."""
    if file is not None:
        try:
            return _checked(file.read_text(encoding="utf-8-sig", errors="replace").strip(), str(file))
        except OSError as error:
            raise UsageError(f"Cannot read the token file {file}: {error.strerror}.") from None
    token = os.environ.get(VARIABLE, "").strip()
    return _checked(token, VARIABLE) if token else None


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
        raise UsageError(f"Cannot keep a token in {path} ({error.strerror}); set {VARIABLE}.") from None
    return configured_token(path) or ""


def _checked(token: str, source: str) -> str:
    if not token or not token.isascii() or not token.isprintable():
        raise UsageError(f"The token in {source} must be one line of printable ASCII.")
    return token
