"""The metrics that Python models make. As on Triton, a model's instances share each series."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from prometheus_client.utils import floatToGoString

from dinfer.runtime.wire.generated.control_pb2 import StatusReply
from dinfer.runtime.wire.generated.workload_pb2 import ModelMetric

_Labels = tuple[tuple[str, str], ...]


@dataclass
class _Series:
    present: dict[str, ModelMetric] = field(default_factory=dict)
    """By source."""
    earlier: dict[str, ModelMetric] = field(default_factory=dict)
    """The last figures of sources that are gone or silent. Without them, a total would run backwards."""


class ModelMetrics:
    """It writes the text itself, since the library would add `_total` to a model's names."""

    def __init__(self) -> None:
        self._families: dict[str, dict[_Labels, _Series]] = {}
        self._lock = threading.Lock()

    def exposition(self, status: StatusReply) -> bytes:
        with self._lock:
            self._update([each for w in status.workers if w.reachable for each in w.info.metrics])
            return "".join(
                f"{line}\n" for name in sorted(self._families) for line in self._lines(name)
            ).encode()

    def _update(self, metrics: Sequence[ModelMetric]) -> None:
        families: dict[str, dict[_Labels, _Series]] = {}
        for metric in metrics:
            family, labels = families.setdefault(metric.name, {}), tuple(sorted(metric.labels.items()))
            kept = family.setdefault(labels, _Series()).present[metric.source] = ModelMetric()
            kept.CopyFrom(metric)  # or it would keep the whole reply
        for name, family in families.items():
            for labels, series in family.items():
                if last := self._families.get(name, {}).get(labels):
                    known = last.earlier | last.present
                    series.earlier = {key: known[key] for key in known.keys() - series.present.keys()}
        self._families = families

    def _lines(self, name: str) -> Iterator[str]:
        """Where models disagree about a family's kind or a series' buckets, the first has its way."""
        family = self._families[name]
        first = next(iter(next(iter(family.values())).present.values()))
        yield f"# HELP {name} {_escaped(first.description)}"
        yield f"# TYPE {name} {first.kind}"
        for labels, series in sorted(family.items()):
            parts = [*series.present.values(), *(() if first.kind == "gauge" else series.earlier.values())]
            parts = [each for each in parts if each.kind == first.kind and each.bounds == parts[0].bounds]
            if not parts:
                continue
            total, latest = sum(each.value for each in parts), max(parts, key=lambda each: each.set_at)
            if first.kind != "histogram":
                yield _sample(name, labels, latest.value if latest.set_at else total)
                continue
            counts = list(itertools.accumulate(map(sum, zip(*(each.counts for each in parts), strict=True))))
            for bound, count in zip((*parts[0].bounds, float("inf")), counts, strict=True):
                yield _sample(f"{name}_bucket", (*labels, ("le", _number(bound))), count)
            yield _sample(f"{name}_sum", labels, total)
            yield _sample(f"{name}_count", labels, counts[-1])


def _sample(name: str, labels: _Labels, value: float) -> str:
    pairs = ",".join('{}="{}"'.format(key, _escaped(text).replace('"', r"\"")) for key, text in labels)
    return f"{name}{{{pairs}}} {_number(value)}" if pairs else f"{name} {_number(value)}"


def _number(value: float) -> str:
    return str(int(value)) if float(value).is_integer() else str(floatToGoString(value))  # type: ignore[no-untyped-call]


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")
