"""What a request costs between its client and a gateway, measured on loopback with neither."""

import statistics
import time
from typing import Any

import grpc
import numpy as np

from dinfer.client import messages
from dinfer.gateway.forms import read_submission
from dinfer.gateway.reply import Reply
from dinfer.planner.predict import Timed
from dinfer.wire import http2, rpc
from dinfer.wire.generated.inference_pb2 import ModelInferResponse
from dinfer.wire.loop import run_on_loop

_CALLS = 16
_MOST_BYTES = 4 << 20  # beyond this the cost is taken to grow with the size


def measure_front(request_bytes: int, answer_bytes: int) -> Timed:
    """Its `busy` covers both ends."""
    scale = max((request_bytes + answer_bytes) / _MOST_BYTES, 1)
    request, answer = (np.zeros(int(size / scale), np.uint8) for size in (request_bytes, answer_bytes))

    async def respond(data: bytes, _context: Any) -> bytes:
        read_submission(data)
        return Reply(ModelInferResponse(), b"", "", [answer.data]).serialized()

    async def start() -> tuple[http2.Server, str]:
        server = http2.Server(2 * _MOST_BYTES)
        handlers: dict[str, Any] = {"Ask": grpc.unary_unary_rpc_method_handler(respond)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("front", handlers)])
        return server, await server.start("127.0.0.1", 0)

    server, address = run_on_loop(start())
    times: list[float] = []
    try:
        with rpc.calling(address), rpc.worker_channel(address, None) as channel:
            ask = channel.unary_unary("/front/Ask")
            for call in range(-2, _CALLS):  # the first ones connect and warm up
                if call == 0:
                    times, cpu = [], time.process_time()
                begun = time.perf_counter()
                data = messages.infer_request("", {"": request}, None, None).SerializeToString()
                list(ModelInferResponse.FromString(ask(data, timeout=10)).raw_output_contents)
                times.append(time.perf_counter() - begun)
            busy = (time.process_time() - cpu) / sum(times)
    finally:
        run_on_loop(server.stop(0))
    return Timed(scale * statistics.median(times), busy)
