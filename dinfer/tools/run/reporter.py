"""How a run tells of its progress and results, without knowing how they are shown."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from dinfer.ir.graph import Array
from dinfer.tools.run.comparisons import Comparison
from dinfer.tools.run.iterations import Iteration, Timings
from dinfer.tools.tensors.outputs import Tops


class Reporter(Protocol):
    def notice(self, text: str) -> None: ...

    def loading(self) -> AbstractContextManager[None]:
        """Encloses the first load, which may spend a while tuning."""

    def loaded(self, model: str, backends: Sequence[str], ms: float) -> None: ...

    def ran(self, iteration: Iteration, arrays: Mapping[str, Array], tops: Tops) -> None: ...

    def timed(self, timings: Timings) -> None: ...

    def compared(self, comparison: Comparison) -> None: ...

    def layers(self, lines: Iterable[str]) -> None: ...

    def profiled(self, profile: Mapping[str, Any], as_json: bool, as_table: bool) -> None: ...

    def wrote(self, paths: Iterable[Path]) -> None: ...

    def finish(self, failures: Sequence[str]) -> None: ...
