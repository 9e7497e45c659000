"""Latencies in an HDR histogram, whose size is fixed and whose sums are exact."""

from collections.abc import Iterable, Sequence

from hdrh.histogram import HdrHistogram

_LONGEST_MICROSECONDS = 24 * 3600 * 10**6
_SIGNIFICANT_FIGURES = 3


class Latencies:
    def __init__(self, encoded: Iterable[str] = ()) -> None:
        """The sum of some histograms, as `encode` gives them."""
        self._histogram = HdrHistogram(1, _LONGEST_MICROSECONDS, _SIGNIFICANT_FIGURES)
        for text in encoded:
            try:
                self._histogram.decode_and_add(text)
            except Exception as error:  # the library's errors have no base of their own
                raise ValueError("a histogram cannot be decoded") from error

    def record(self, seconds: float) -> None:
        self._histogram.record_value(min(round(seconds * 1e6), _LONGEST_MICROSECONDS))

    def encode(self) -> str:
        """HdrHistogram's compressed V2 form, in base64, which its tools in any language read."""
        return str(self._histogram.encode().decode())

    @property
    def count(self) -> int:
        return int(self._histogram.total_count)

    def percentiles_ms(self, percentiles: Sequence[float]) -> list[float]:
        found = self._histogram.get_percentile_to_value_dict(percentiles)
        return [found[percentile] / 1000 for percentile in percentiles]
