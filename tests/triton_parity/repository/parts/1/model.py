"""Sends each word of its input as a response. A full stop after one, or alone, ends the answer.

`error` sends an error and `raise` raises one. After `hold`, the rest is sent from a thread, once another
request has said `release`. After `endless` it sends until it is cancelled, which `cancelled` waits for.
"""

import threading
import time

import numpy as np
import triton_python_backend_utils as pb_utils

SECONDS = 30


class TritonPythonModel:
    def initialize(self, args):
        self.released, self.cancelled = threading.Semaphore(0), threading.Semaphore(0)

    def execute(self, requests):
        for request in requests:
            words = pb_utils.get_input_tensor_by_name(request, "script").as_numpy()[0].decode().split()
            sender = request.get_response_sender()
            if words[0] in ("hold", "endless"):
                threading.Thread(target=self.follow, args=(words, sender), daemon=True).start()
            else:
                self.follow(words, sender)

    def follow(self, words, sender):
        for word in words:
            flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if word.endswith(".") else 0
            match word.removesuffix("."):
                case "":
                    sender.send(flags=flags)
                case "error":
                    error = pb_utils.TritonError("<<a bad part>>", pb_utils.TritonError.INVALID_ARG)
                    sender.send(pb_utils.InferenceResponse(error=error), flags)
                case "raise":
                    raise ValueError("<<it broke>>")
                case "hold":
                    self.released.acquire(timeout=SECONDS)
                case "release":
                    self.released.release()
                case "endless":
                    self.send_until_cancelled(sender)
                case "cancelled":
                    sender.send(part(str(self.cancelled.acquire(timeout=SECONDS))), flags)
                case other:
                    sender.send(part(other), flags)

    def send_until_cancelled(self, sender):
        end = time.monotonic() + SECONDS
        while time.monotonic() < end:
            if sender.is_cancelled():
                self.cancelled.release()
                return
            sender.send(part("more"))
            time.sleep(0.01)


def part(text):
    return pb_utils.InferenceResponse([pb_utils.Tensor("text", np.array([text], object))])
