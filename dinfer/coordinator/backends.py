"""The backends that a plan may use: those installed here, and those that standalone workers offer."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dinfer.backend.registry import BackendChoice, check_installed, parse_choices
from dinfer.coordinator.worker_client import WorkerClient
from dinfer.errors import UsageError, listing
from dinfer.graph import Graph
from dinfer.planner.place import default_backends
from dinfer.runtime.advisors import Discoverable
from dinfer.wire.tokens import configured_token, new_token, user_token


@dataclass(frozen=True)
class Backends:
    choices: Mapping[str, BackendChoice]
    """By name, in order of preference."""
    standalone: Mapping[str, Sequence[WorkerClient]]
    """A backend that is here runs only on these workers."""
    token: str

    def advisor(self, name: str) -> Discoverable:
        """For planning with no Ray: a standalone worker, or else the backend in this process."""
        return self.standalone[name][0] if name in self.standalone else self.choices[name].create()


@contextlib.contextmanager
def open_backends(
    graph: Graph,
    names: str | Sequence[str] | None,
    options: Mapping[str, Any] | None,
    remote: str | Sequence[str],
    token_file: Path | None,
) -> Iterator[Backends]:
    """With no `names`, the standalone workers' backends come first, then the default ones."""
    entries = [remote] if isinstance(remote, str) else remote
    addresses = [address.strip() for entry in entries for address in entry.split(",")]
    token = configured_token(token_file) or (user_token() if addresses else new_token())
    with contextlib.ExitStack() as cleanup:
        clients = [cleanup.enter_context(contextlib.closing(WorkerClient(a, token, True))) for a in addresses]
        standalone: dict[str, list[WorkerClient]] = {}
        for client in {client.info.id: client for client in clients}.values():
            standalone.setdefault(client.info.backend, []).append(client)
        if names is None:
            names = list(dict.fromkeys([*standalone, *default_backends(graph)]))
        choices = {choice.name: choice for choice in parse_choices(names, options)}
        for name, (client, *_) in standalone.items():
            if name not in choices:
                raise UsageError(
                    f"The worker at {client.address} hosts {name!r}, but the backends are {listing(choices)}."
                )
            if choices[name].options:
                raise UsageError(
                    f"The options of {name!r} belong to its `dinfer worker` command, at {client.address}."
                )
        check_installed(choice.kind for name, choice in choices.items() if name not in standalone)
        yield Backends(choices, standalone, token)
