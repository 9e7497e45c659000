"""The backends that a plan may use: those installed here, and those that standalone workers offer."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dinfer.backend.registry import BackendChoice, check_installed, parse_choices
from dinfer.coordinator.worker_client import WorkerClient
from dinfer.errors import UsageError, listing
from dinfer.graph import Graph
from dinfer.planner.place import default_backends
from dinfer.runtime.advisors import Discoverable
from dinfer.wire.tls import Tls, worker_tls
from dinfer.wire.tokens import control_token, new_token, user_token


@dataclass(frozen=True)
class Remotes:
    """The standalone workers, and the credentials that all workers demand."""

    workers: Mapping[str, Sequence[WorkerClient]]
    """By backend. One that is here runs only on these workers."""
    token: str = field(repr=False)
    tls: Tls | None

    def choose(
        self, graph: Graph, names: str | Sequence[str] | None, options: Mapping[str, Any] | None
    ) -> list[BackendChoice]:
        """With no `names`, the standalone workers' backends come first, then the default ones."""
        choices = parse_choices(self.default_backends(graph) if names is None else names, options)
        for choice in choices:
            if choice.options and choice.name in self.workers:
                raise UsageError(
                    f"The options of {choice.name!r} belong to its `dinfer worker` command, "
                    f"at {self.workers[choice.name][0].address}."
                )
        check_installed(choice.kind for choice in choices if choice.name not in self.workers)
        return choices

    def default_backends(self, graph: Graph) -> list[str]:
        return list(dict.fromkeys([*self.workers, *default_backends(graph)]))

    def check_all_used(self, names: str | Iterable[str] | None) -> None:
        """`names` is as for `-c`."""
        if names is None:
            return
        chosen = [choice.name for choice in parse_choices(names if isinstance(names, str) else list(names))]
        for name, (client, *_) in self.workers.items():
            if name not in chosen:
                raise UsageError(
                    f"The worker at {client.address} hosts {name!r}, but the backends are {listing(chosen)}."
                )


@contextlib.contextmanager
def open_remotes(remote: str | Sequence[str], token: str | None, tls: Tls | None) -> Iterator[Remotes]:
    """With no standalone worker the token is a random one, which no client can know."""
    entries = [remote] if isinstance(remote, str) else remote
    addresses = [address.strip() for entry in entries for address in entry.split(",")]
    token = (token or user_token()) if addresses else new_token()
    with contextlib.ExitStack() as cleanup:
        clients = [
            cleanup.enter_context(contextlib.closing(WorkerClient(a, token, True, tls))) for a in addresses
        ]
        workers: dict[str, list[WorkerClient]] = {}
        for client in {client.info.id: client for client in clients}.values():
            workers.setdefault(client.info.backend, []).append(client)
        yield Remotes(workers, token, tls)


@dataclass(frozen=True)
class Backends:
    """For planning with no Ray."""

    choices: Mapping[str, BackendChoice]
    """By name, in order of preference."""
    remotes: Remotes

    def advisor(self, name: str) -> Discoverable:
        """A standalone worker, or else the backend in this process."""
        return self.remotes.workers[name][0] if name in self.remotes.workers else self.choices[name].create()


@contextlib.contextmanager
def open_backends(
    graph: Graph,
    names: str | Sequence[str] | None,
    options: Mapping[str, Any] | None,
    remote: str | Sequence[str],
    token_file: Path | None,
) -> Iterator[Backends]:
    with open_remotes(remote, control_token(token_file), worker_tls()) as remotes:
        remotes.check_all_used(names)
        yield Backends({choice.name: choice for choice in remotes.choose(graph, names, options)}, remotes)
