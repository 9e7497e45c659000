"""What a request costs between its client and a gateway, measured on loopback with neither."""

import statistics
import time
from functools import partial

import numpy as np

from dinfer import _core
from dinfer.client import messages
from dinfer.compiler.planner.estimates.predict import Timed
from dinfer.runtime.wire import rpc
from dinfer.runtime.wire.address import listen
from dinfer.runtime.wire.generated.inference_pb2 import ModelInferResponse

_CALLS = 16
_MOST_BYTES = 4 << 20  # beyond this the cost is taken to grow with the size


def measure_front(request_bytes: int, answer_bytes: int) -> Timed:
    """Its `busy` covers both ends."""
    scale = max((request_bytes + answer_bytes) / _MOST_BYTES, 1)
    request, answer = (np.zeros(int(size / scale), np.uint8) for size in (request_bytes, answer_bytes))

    reply = ModelInferResponse(raw_output_contents=[answer.tobytes()]).SerializeToString()

    def respond(call: _core.Call) -> None:
        def answer_it(_request: object) -> None:
            call.write(reply)
            call.finish(None)

        call.read().add_done_callback(answer_it)

    server = _core.Server(None, None, 2 * _MOST_BYTES, 10)
    address = listen("127.0.0.1", 0, partial(server.serve_clients, tls=None, on_call=respond, gateway=None))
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
        server.stop(0).result()
    return Timed(scale * statistics.median(times), busy)
