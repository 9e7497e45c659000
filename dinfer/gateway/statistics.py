"""What one version of a model has done so far. A request costs it a few additions and a bisection."""

import copy
import time
from bisect import bisect_left
from collections import Counter

from dinfer.runtime.driver import Job
from dinfer.wire.generated import inference_pb2 as pb

LATENCY_BOUNDS_NS = [int(step * 10**power) for power in range(5, 11) for step in (1, 2.5, 5)][1:]
"""From 0.25 ms to 50 s."""


class Statistics:
    def __init__(self) -> None:
        self.successes = self.success_ns = self.rows = 0
        self.queue_ns = self.compute_ns = self.input_ns = self.output_ns = 0
        self.latencies = [0] * (len(LATENCY_BOUNDS_NS) + 1)
        """The successes up to each bound and over the one before, and then those over them all."""
        self.failures: Counter[str] = Counter()
        """By status code."""
        self.failure_ns = 0
        self.runs: Counter[int] = Counter()
        """By batch size, as is the next."""
        self.run_ns: Counter[int] = Counter()
        self.last_request = 0.0

    def succeeded(self, job: Job, rows: int, total_ns: int, input_ns: int, output_ns: int) -> None:
        self.successes += 1
        self.rows += rows
        self.success_ns += total_ns
        self.latencies[bisect_left(LATENCY_BOUNDS_NS, total_ns)] += 1
        self.queue_ns += job.queue_ns
        self.compute_ns += job.compute_ns
        self.input_ns += input_ns
        self.output_ns += output_ns
        self.last_request = time.time()

    def failed(self, code: str, total_ns: int) -> None:
        self.failures[code] += 1
        self.failure_ns += total_ns
        self.last_request = time.time()

    def ran(self, rows: int, compute_ns: int) -> None:
        self.runs[rows] += 1
        self.run_ns[rows] += compute_ns

    def copy(self) -> "Statistics":
        twin = Statistics()
        vars(twin).update((name, copy.copy(value)) for name, value in vars(self).items())
        return twin

    def describe(self, name: str, version: str) -> pb.ModelStatistics:
        def each(ns: int) -> pb.StatisticDuration:
            return pb.StatisticDuration(count=self.successes, ns=ns)

        return pb.ModelStatistics(
            name=name,
            version=version,
            last_inference=int(self.last_request * 1000),
            inference_count=self.rows,
            execution_count=self.runs.total(),
            inference_stats=pb.InferStatistics(
                success=each(self.success_ns),
                fail=pb.StatisticDuration(count=self.failures.total(), ns=self.failure_ns),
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
