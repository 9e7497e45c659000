"""The backends that a plan may use: those installed here, and those that standalone workers offer."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from dinfer.backend.registry import parse_choices
from dinfer.compiler.planner.lineup import AUTO, Lineup
from dinfer.errors import UsageError, listing
from dinfer.ir.graph import Graph
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.wire.tls import Tls
from dinfer.runtime.wire.tokens import new_token, user_token
from dinfer.serving.coordinator.worker_client import WorkerClient


@dataclass(frozen=True)
class Remotes:
    """The standalone workers, and the credentials that all workers demand."""

    workers: Mapping[str, Sequence[WorkerClient]]
    """By backend. One that is here runs only on these workers."""
    token: str = field(repr=False)
    tls: Tls | None

    def line_up(self, graph: Graph, settings: LoadSettings) -> Lineup:
        lineup = settings.line_up(graph, self.workers)
        for choice in lineup.choices:
            if choice.options and choice.name in self.workers:
                raise UsageError(
                    f"The options of {choice.name!r} belong to its `dinfer worker` command, "
                    f"at {self.workers[choice.name][0].address}."
                )
        return lineup

    def of_kind(self, kind: str) -> list[WorkerClient]:
        """Those of the first backend that is of this kind."""
        return next((list(each) for each in self.workers.values() if each[0].info.kind == kind), [])

    def check_all_used(self, names: str | Iterable[str] | None) -> None:
        """`names` is as for `-c`."""
        if names is None:
            return
        chosen = [choice.name for choice in parse_choices(names if isinstance(names, str) else list(names))]
        for name, (client, *_) in self.workers.items():
            if name not in chosen and chosen != [AUTO]:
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
