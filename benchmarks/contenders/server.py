"""A contender that speaks the Open Inference Protocol. All of them are checked and timed by this code."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc

import dinfer
from contenders.contender import CONCURRENCY, Window
from contenders.engine import Tensors
from contenders.judging import Judge, against_the_engine
from contenders.load import apply_load
from contenders.models import Model
from contenders.processes import Program
from dinfer.runtime.wire import rpc
from dinfer.runtime.wire.generated.inference_pb2 import ModelConfigRequest

_CALL_SECONDS = 60


@dataclass(frozen=True)
class Server:
    program: Program
    address: str
    choice: str = ""
    judge: Judge = against_the_engine

    def prepare(self, model: Model) -> str:
        """Unlike requests go at once, so that every instance answers and batches must be split rightly."""
        self.program.check_on_loopback()
        with dinfer.Client(self.address) as client, ThreadPoolExecutor(CONCURRENCY) as pool:
            answers = list(
                pool.map(lambda x: client.infer(model.name, x, timeout=_CALL_SECONDS), model.samples)
            )
        self.check(model, answers)
        return self.choice

    def check(self, model: Model, answers: Sequence[Tensors]) -> None:
        if flaw := self.judge(model, answers):
            self.program.fail(flaw)

    def throughput(self, model: Model, seconds: float) -> Window:
        return self._timed(model, CONCURRENCY, seconds)

    def latency(self, model: Model, seconds: float) -> Window:
        return self._timed(model, 1, seconds)

    def cpu_seconds(self) -> float:
        return self.program.cpu_seconds()

    def _timed(self, model: Model, concurrency: int, seconds: float) -> Window:
        is_batched = self._is_batched(model)
        before = self.cpu_seconds()
        load = apply_load(self.address, model, is_batched, concurrency, seconds)
        cpu_ms = (self.cpu_seconds() - before) * 1000
        return Window(load.requests_per_second, load.median_ms, cpu_ms / load.requests)

    def _is_batched(self, model: Model) -> bool:
        """perf_analyzer then wants shapes without their first dimension."""
        with grpc.insecure_channel(self.address, rpc.WORKER_CLIENT_OPTIONS) as channel:
            stub, request = rpc.Stub(channel, rpc.INFERENCE_SERVICE), ModelConfigRequest(name=model.name)
            return stub.ModelConfig(request, timeout=_CALL_SECONDS).config.max_batch_size > 0
