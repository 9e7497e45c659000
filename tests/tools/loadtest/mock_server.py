"""A server of the Open Inference Protocol that has none of dinfer's code: its messages are tritonclient's."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc


class MockServer(service_pb2_grpc.GRPCInferenceServiceServicer):
    """Every model but `absent` gives `y` = 2 `x` and `z` = -`x`."""

    def __init__(self):
        self.requests, self.peers, self.tokens = [], set(), set()
        self.before_answering = lambda number, context: None
        self.raw_answers = True
        self.closing = threading.Event()
        self._lock = threading.Lock()

    def ModelMetadata(self, request, context):
        if request.name == "absent":
            context.abort(grpc.StatusCode.NOT_FOUND, "There is no such model.")
        x, y, z = ({"name": name, "datatype": "FP32", "shape": [-1, -1]} for name in "xyz")
        return service_pb2.ModelMetadataResponse(name=request.name, inputs=[x], outputs=[y, z])

    def ModelInfer(self, request, context):
        with self._lock:
            self.requests.append(request)
            number = len(self.requests)
        self.peers.add(context.peer())
        self.tokens.add(dict(context.invocation_metadata()).get("authorization"))
        self.before_answering(number, context)
        x, response = (
            np.frombuffer(request.raw_input_contents[0], np.float32),
            service_pb2.ModelInferResponse(),
        )
        for name in [output.name for output in request.outputs] or "yz":
            values = {"y": 2 * x, "z": -x}[name]
            tensor = response.outputs.add(name=name, datatype="FP32", shape=request.inputs[0].shape)
            if self.raw_answers:
                response.raw_output_contents.append(values.tobytes())
            else:
                tensor.contents.fp32_contents.extend(values)
        return response

    def never_answer(self, _number, _context):
        self.closing.wait(60)


@contextlib.contextmanager
def mock_server(host="127.0.0.1", port=0, credentials=None, threads=16):
    mock = MockServer()
    with ThreadPoolExecutor(threads) as pool:
        server = grpc.server(pool, options=[("grpc.so_reuseport", 0)])
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(mock, server)
        address = f"{host}:{port}"
        mock.port = (
            server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        )
        mock.url, mock.stop = f"{host}:{mock.port}", lambda: server.stop(None)
        server.start()
        try:
            yield mock
        finally:
            mock.closing.set()
            server.stop(None).wait()
