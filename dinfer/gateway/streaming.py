"""ModelStreamInfer: many requests on one stream. They run at once, and are answered in order."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from dinfer.errors import Error, UnavailableError, brief
from dinfer.gateway.forms import Submission, read_submission
from dinfer.gateway.reply import FINAL, Reply
from dinfer.wire.generated import inference_pb2 as pb

logger = logging.getLogger(__name__)

Infer = Callable[[Submission], Coroutine[Any, Any, Reply]]

# Past this many answers that a client has not taken, its stream is not read.
_MOST_UNANSWERED = 256


class Streams:
    def __init__(self) -> None:
        self._readers: set[asyncio.Task[None]] = set()
        self._stopping = False

    def stop(self) -> None:
        """Each answers what it has read, and ends. An idle one would otherwise hold the server up."""
        self._stopping = True
        for reader in self._readers:
            reader.cancel()

    async def serve(self, context: Any, infer: Infer) -> None:
        answers: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()
        room = asyncio.Semaphore(_MOST_UNANSWERED)

        async def read() -> None:
            while not self._stopping and await room.acquire():
                if (data := await context.read()) is grpc.aio.EOF:
                    return
                answers.put_nowait(asyncio.create_task(_answer(data, infer)))

        self._readers.add(reader := asyncio.create_task(read()))
        reader.add_done_callback(lambda _: answers.put_nowait(None))
        try:
            while answer := await answers.get():
                await context.write(await answer)
                room.release()
            if self._stopping:
                raise UnavailableError("The server is stopping.")
            reader.result()
        finally:
            self._readers.discard(reader)
            reader.cancel()
            with contextlib.suppress(asyncio.QueueEmpty):
                while answer := answers.get_nowait():
                    answer.cancel()


async def _answer(data: bytes, infer: Infer) -> bytes:
    failure, submission = pb.ModelStreamInferResponse(infer_response=FINAL), None
    try:
        return (await infer(submission := read_submission(data))).serialized_for_a_stream()
    except DecodeError:
        failure.error_message = "The request is not a valid message for this call."
    except Exception as error:
        if not isinstance(error, Error):
            logger.exception("A streamed request failed")
        failure.error_message = brief(error)
    if submission is not None:
        failure.infer_response.id, failure.infer_response.model_name = submission.id, submission.form.name
    return failure.SerializeToString()
