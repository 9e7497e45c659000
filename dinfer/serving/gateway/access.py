"""A gateway's tokens."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Access:
    token: str | None = field(default=None, repr=False)
    control_token: str | None = field(default=None, repr=False)
    """It is good for every call. With none, `token` is."""
