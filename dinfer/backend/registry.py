"""Finds installed backends, and reads a user's choice of them."""

import contextlib
import difflib
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from dinfer.backend.environments import interpreter_for, interpreter_of
from dinfer.backend.interface import Backend
from dinfer.errors import BackendError, Error, UsageError, brief, listing
from dinfer.ir.dialects.python import PYTHON

_PROXY = "dinfer_workers.environment.proxy:ProxyBackend"
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_wrappers: dict[str, Callable[[Backend], Backend]] = {}


@dataclass(frozen=True)
class BackendChoice:
    """One entry of `-c`: `mock`, or `fast=mock` for an instance with a name of its own."""

    name: str
    kind: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def create(self) -> Backend:
        """One that needs another Python environment comes as a proxy for a worker there."""
        backend_class = load_class(self.kind)
        options = {key: self._convert(key, backend_class.defaults) for key in self.options}
        try:
            python = interpreter_for(backend_class)
            backend = (
                pkgutil.resolve_name(_PROXY)(python, self, options) if python else backend_class(options)
            )
            return _wrappers[self.name](backend) if self.name in _wrappers else backend
        except Error:
            raise
        except Exception as error:
            raise BackendError(f"The backend {self.name!r} failed to start: {brief(error)}") from error

    @property
    def environment(self) -> str:
        """The one in which its workers run. For Python models, each names its own."""
        return (
            str(self.options.get("environment", ""))
            if self.kind == PYTHON
            else load_class(self.kind).environment
        )

    def interpreter(self) -> str | None:
        """The Python that has to run its workers, or None if this one can."""
        return (
            interpreter_of(self.environment)
            if self.kind == PYTHON
            else interpreter_for(load_class(self.kind))
        )

    def limited_to(self, granted: Mapping[str, Any]) -> "BackendChoice":
        """For a choice that came over a port: it keeps a privileged option only at the granted value."""
        if not self.options or self.kind not in installed():
            return self
        try:
            privileged = load_class(self.kind).privileged
        except BackendError:  # so it cannot be created either
            return replace(self, options={})
        kept = {
            key: value
            for key, value in self.options.items()
            if key not in privileged or (key in granted and option_text(granted[key]) == option_text(value))
        }
        return replace(self, options=kept)

    def _convert(self, key: str, defaults: Mapping[str, Any]) -> Any:
        if key not in defaults:
            raise UsageError(
                f"The backend {self.name!r} has no option {key!r}{_suggestion(key, defaults)}; "
                f"it has {listing(defaults)}."
            )
        text, kind = option_text(self.options[key]), type(defaults[key])
        try:
            return _BOOLEANS[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            raise UsageError(f"The option {self.name}.{key} takes a {kind.__name__}, not {text!r}.") from None


def option_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple | set) else str(value)


@contextlib.contextmanager
def wrapping(name: str, wrap: Callable[[Backend], Backend]) -> Iterator[None]:
    """Meanwhile, each backend that is made under this name goes through `wrap`."""
    if name in _wrappers:
        raise UsageError(f"The backend {name!r} is wrapped already.")
    _wrappers[name] = wrap
    try:
        yield
    finally:
        del _wrappers[name]


@cache
def installed() -> Mapping[str, EntryPoint]:
    return {
        entry.name: entry for entry in sorted(entry_points(group="dinfer.backends"), key=lambda e: e.name)
    }


def check_installed(kinds: Iterable[str]) -> None:
    if unknown := [kind for kind in kinds if kind not in installed()]:
        raise UsageError(
            f"Unknown backend {listing(unknown)}{_suggestion(unknown[0], installed())}; "
            f"those installed are {listing(installed())}."
        )


def load_class(kind: str) -> type[Backend]:
    check_installed([kind])
    try:
        backend_class: type[Backend] = installed()[kind].load()
    except Exception as error:
        raise BackendError(f"The backend {kind!r} cannot be loaded: {brief(error)}") from error
    return backend_class


def parse_choices(
    backends: str | Sequence[str], options: Mapping[str, Any] | None = None
) -> list[BackendChoice]:
    """Backends by preference. An option's prefix names one instance, or a kind and so all its instances."""
    entries = [backends] if isinstance(backends, str) else backends
    kinds: dict[str, str] = {}
    for entry in map(str.strip, ",".join(entries).split(",")):
        name, _, kind = entry.partition("=")
        if not name or name in kinds:
            raise UsageError(
                f"Each backend needs a name of its own, as in fast=mock,slow=mock; got {entry!r}."
            )
        kinds[name] = kind or name

    grouped: dict[str, dict[str, Any]] = {}
    for key, value in (options or {}).items():
        prefix, _, option = key.partition(".")
        if not option or (prefix not in kinds and prefix not in kinds.values()):
            raise UsageError(f"The option {key!r} must be BACKEND.KEY, for one of {listing(kinds)}.")
        grouped.setdefault(prefix, {})[option] = value
    return [BackendChoice(n, kind, grouped.get(kind, {}) | grouped.get(n, {})) for n, kind in kinds.items()]


def _suggestion(wrong: str, known: Iterable[str]) -> str:
    return "".join(
        f" (did you mean {close!r}?)" for close in difflib.get_close_matches(wrong, list(known), 1)
    )
