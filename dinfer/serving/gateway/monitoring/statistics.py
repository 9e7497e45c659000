"""What one version of a model has done so far, as the core has counted it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dinfer.runtime.wire.generated import inference_pb2 as pb


@dataclass(frozen=True)
class Statistics:
    successes: int
    rows: int
    success_ns: int
    queue_ns: int
    compute_ns: int
    input_ns: int
    output_ns: int
    latencies: Sequence[int]
    """The successes up to each of LATENCY_BOUNDS_NS and over the one before, and then those over them all."""
    failures: Mapping[str, int]
    """By status code."""
    failure_ns: int
    runs: Mapping[int, int]
    """By batch size, as is the next."""
    run_ns: Mapping[int, int]
    last_request: float
    steps: Sequence[tuple[int, int]] = ()
    """Of an ensemble: the runs of each step, and their nanoseconds. It ends at the last that has run."""

    @property
    def run_count(self) -> int:
        return sum(self.runs.values())

    @property
    def failure_count(self) -> int:
        return sum(self.failures.values())

    def describe(self, name: str, version: str) -> pb.ModelStatistics:
        def each(ns: int) -> pb.StatisticDuration:
            return pb.StatisticDuration(count=self.successes, ns=ns)

        return pb.ModelStatistics(
            name=name,
            version=version,
            last_inference=int(self.last_request * 1000),
            inference_count=self.rows,
            execution_count=self.run_count,
            inference_stats=pb.InferStatistics(
                success=each(self.success_ns),
                fail=pb.StatisticDuration(count=self.failure_count, ns=self.failure_ns),
                queue=each(self.queue_ns),
                compute_input=each(self.input_ns),
                compute_infer=each(self.compute_ns),
                compute_output=each(self.output_ns),
                cache_hit=pb.StatisticDuration(),
                cache_miss=pb.StatisticDuration(),
            ),
            batch_stats=[
                pb.InferBatchStatistics(
                    batch_size=rows,
                    compute_input=pb.StatisticDuration(count=count),
                    compute_infer=pb.StatisticDuration(count=count, ns=self.run_ns[rows]),
                    compute_output=pb.StatisticDuration(count=count),
                )
                for rows, count in sorted(self.runs.items())
            ],
        )
