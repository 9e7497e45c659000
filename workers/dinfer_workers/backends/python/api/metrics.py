"""A model's own metrics. The gateway joins those of all instances, and shows them with its own."""

import bisect
import itertools
import re
import secrets
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from dinfer_workers.backends.python.api.errors import TritonModelException

_NAME = re.compile(r"(?!dinfer_|nv_inference_)[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_SOURCE = secrets.token_hex(8)

_lock = threading.RLock()
_families: "weakref.WeakValueDictionary[str, MetricFamily]" = weakref.WeakValueDictionary()
_series: "weakref.WeakValueDictionary[tuple[Any, ...], Metric]" = weakref.WeakValueDictionary()


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"

    def __init__(self, name: str, description: str, kind: str) -> None:
        if not _NAME.fullmatch(name):
            raise TritonModelException(
                f"{name!r} is not a valid name for a metric, or begins as the server's own do."
            )
        if kind not in (self.COUNTER, self.GAUGE, self.HISTOGRAM):
            raise TritonModelException(f"The kind of {name} must be one of MetricFamily's, not {kind!r}.")
        self._name, self._description, self._kind = name, _text(description), kind
        with _lock:
            if (known := _families.setdefault(name, self))._kind != kind:
                raise TritonModelException(f"The metric {name} is a {known._kind} already, not a {kind}.")

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None
    ) -> "Metric":
        """A series is shown for as long as the model keeps it."""
        labels, bounds = dict(labels or {}), [float(bound) for bound in buckets or ()]
        is_histogram = self._kind == self.HISTOGRAM
        for label in labels:
            if not _LABEL.fullmatch(label) or (is_histogram and label == "le"):
                raise TritonModelException(f"{label!r} is not a valid name for a label of {self._name}.")
        if is_histogram != (buckets is not None):
            raise TritonModelException(f"{self._name} is a {self._kind}, and only a histogram has buckets.")
        if not all(low < high for low, high in itertools.pairwise(bounds)):
            raise TritonModelException(f"The buckets of {self._name} must rise, and {bounds} do not.")
        made = Metric(self, {label: _text(value) for label, value in labels.items()}, bounds)
        with _lock:
            return _series.setdefault((self._name, *sorted(made._labels.items())), made)


class Metric:
    def __init__(self, family: MetricFamily, labels: dict[str, str], bounds: list[float]) -> None:
        self._family, self._labels = family, labels
        self._bounds = [bound for bound in bounds if bound != float("inf")]
        self._counts = [0] * (len(self._bounds) + 1)
        self._value = self._set_at = 0.0

    def increment(self, value: float) -> None:
        self._expect("increment", MetricFamily.COUNTER, MetricFamily.GAUGE)
        if self._family._kind == MetricFamily.COUNTER and not value >= 0:
            raise TritonModelException(f"The counter {self._family._name} can only rise, not by {value}.")
        with _lock:
            self._value += float(value)

    def set(self, value: float) -> None:
        self._expect("set", MetricFamily.GAUGE)
        with _lock:
            self._value, self._set_at = float(value), time.time()

    def observe(self, value: float) -> None:
        self._expect("observe", MetricFamily.HISTOGRAM)
        with _lock:
            self._value += float(value)
            self._counts[bisect.bisect_left(self._bounds, value)] += 1

    def value(self) -> float:
        """This instance's."""
        self._expect("value", MetricFamily.COUNTER, MetricFamily.GAUGE)
        return self._value

    def _expect(self, method: str, *kinds: str) -> None:
        if (family := self._family)._kind not in kinds:
            raise TritonModelException(f"{family._name} is a {family._kind}, which has no `{method}`.")


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()


def read_all() -> list[dict[str, Any]]:
    """The fields of a ModelMetric for each series."""
    with _lock:
        return [
            {
                "name": each._family._name,
                "description": each._family._description,
                "kind": each._family._kind,
                "labels": each._labels,
                "value": each._value,
                "set_at": each._set_at,
                "bounds": each._bounds,
                "counts": list(each._counts),
                "source": _SOURCE,
            }
            for each in _series.values()
        ]
