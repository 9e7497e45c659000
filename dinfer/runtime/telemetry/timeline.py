"""A host's timeline: the spans of all its runs, traced or not, for whoever listens."""

import threading
from collections.abc import Callable, Mapping, Sequence

from dinfer.runtime.telemetry.spans import Span

Listener = Callable[[Sequence[Span]], None]


class Timeline:
    def __init__(self, listen: Callable[[Listener | None, bool], None]) -> None:
        """`listen` has the host report its spans, with or without layers, or stop doing so."""
        self._listen = listen
        self.listeners: Mapping[Listener, bool] = {}
        """Whether each wants layers. It is replaced, never changed, so that runs read it with no lock."""
        self._lock = threading.Lock()

    def switch(self, listener: Listener, on: bool, layers: bool = False) -> None:
        with self._lock:
            others = {other: wants for other, wants in self.listeners.items() if other != listener}
            self.listeners = {**others, listener: layers} if on else others
            self._listen(self.report if self.listeners else None, any(self.listeners.values()))

    def report(self, spans: Sequence[Span]) -> None:
        for listener, wants_layers in self.listeners.items():
            listener(spans if wants_layers else without_layers(spans))


def without_layers(spans: Sequence[Span]) -> list[Span]:
    return [span for span in spans if span.kind != "layer"]
