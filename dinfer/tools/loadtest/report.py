"""The results of one run, or of several that were alike."""

import socket
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Self

from dinfer.errors import Error
from dinfer.tools.loadtest.measurement import Measurement
from dinfer.tools.loadtest.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Shard:
    """One run of the command."""

    id: str
    host: str
    interrupted: bool
    steps: tuple[Measurement, ...]
    """Fewer than the levels, if it was interrupted."""

    @classmethod
    def of_this_run(cls, steps: Sequence[Measurement], interrupted: bool) -> Self:
        return cls(
            id=uuid.uuid4().hex, host=socket.gethostname(), interrupted=interrupted, steps=tuple(steps)
        )


@dataclass(frozen=True)
class Report:
    """Shards are kept apart, so that merged reports can be merged again with none counted twice."""

    settings: Settings
    shards: tuple[Shard, ...]


def merge(reports: Mapping[str, Report]) -> Report:
    """The keys say where each came from."""
    (first_source, first), *_ = reports.items()
    wanted = asdict(first.settings)
    for source, report in reports.items():
        for name, value in asdict(report.settings).items():
            if value != wanted[name]:
                raise Error(
                    f"Cannot merge unlike runs: {first_source} has {name} {_shown(wanted[name])}, "
                    f"but {source} has {_shown(value)}."
                )
    shards = {shard.id: shard for report in reports.values() for shard in report.shards}
    return Report(first.settings, tuple(shards[key] for key in sorted(shards)))


def _shown(value: object) -> str:
    return repr(list(value) if isinstance(value, tuple) else value)
