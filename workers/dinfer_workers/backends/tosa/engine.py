"""Arm's reference model, in a process of its own.

It holds the GIL for a whole run, prints to stdout, and aborts on some faults. A worker can have none of that.
"""

import contextlib
import os
import pickle
import re
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from dinfer.backend import Array, BackendError, Graph, InputError, TensorInfo
from dinfer.errors import brief
from dinfer.ir.dialects.tosa.writer import serialize
from dinfer.ir.graph import format_shape

_RUNNER = Path(__file__).with_name("runner.py")
_NOISE = re.compile(r"\x1b\[[0-9;]*m|AT /\S+ ")  # colours, and places in its source


class Program:
    """A graph of the tosa dialect, ready to run."""

    def __init__(self, graph: Graph) -> None:
        self.content = serialize(graph)
        self.inputs = [graph.tensors[name] for name in graph.inputs]
        self.outputs = [graph.tensors[name] for name in graph.outputs]


class ReferenceModel:
    """It runs one program at a time. Its process starts at the first run, and again after a crash."""

    def __init__(self, python: str, threads: int) -> None:
        self._python, self._threads = python, threads
        self._lock = threading.Lock()
        self._runner: _Runner | None = None

    def run(self, program: Program, inputs: Mapping[str, Array]) -> list[Array]:
        job = program.content, [_bytes_of(info, inputs[info.name]) for info in program.inputs]
        with self._lock:
            # It is put back only after a reply, so an interrupted job's cannot be taken for the next one's.
            runner, self._runner = self._runner, None
            reply = None
            with contextlib.suppress(BackendError):  # it may have been killed while it was idle
                reply = runner.ask(job) if runner else None
            if runner is None or reply is None:
                runner = _Runner(self._python, self._threads)
                reply = runner.ask(job)
            self._runner, (status, outputs) = runner, reply
            if status != "TOSA_VALID":  # the outputs are junk
                said = runner.said()
                is_bad_index = status == "TOSA_UNPREDICTABLE" and "OpGather" in said
                raise (InputError if is_bad_index else BackendError)(f"Arm's model gave {status}: {said}")
        return [
            np.frombuffer(data, info.dtype).reshape(info.static_shape or ()).copy()
            for info, data in zip(program.outputs, outputs, strict=True)
        ]


def _bytes_of(info: TensorInfo, array: Array) -> bytes:
    """The model itself would check only their count."""
    if (array.dtype, array.shape) != (info.dtype, info.shape):
        raise InputError(
            f"{info.name!r} is {array.dtype} {format_shape(array.shape)}; "
            f"expected {info.dtype} {format_shape(info.shape)}."
        )
    return (array.view(np.uint8) != 0 if array.dtype == np.bool_ else array).tobytes()


class _Runner:
    """Its process ends when it is dropped."""

    def __init__(self, python: str, threads: int) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._log = ours.enter_context(tempfile.TemporaryFile(buffering=0))
            replies, lifeline = os.pipe(), os.pipe()
            self._replies = ours.enter_context(open(replies[0], "rb"))
            ours.callback(os.close, lifeline[1])
            for end in (ends := (replies[1], lifeline[0])):
                theirs.callback(os.close, end)
            settings = {
                "TOSA_MODEL_NO_BACKTRACE": "1",  # or on a fault it forks, and attaches gdb to itself
                "OMP_NUM_THREADS": str(threads),
                "OMP_WAIT_POLICY": "PASSIVE",
                "OPENBLAS_NUM_THREADS": "1",
            }
            self.process = subprocess.Popen(
                [python, "-P", _RUNNER, *map(str, ends)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=ends,
                env=os.environ | settings,
                start_new_session=True,  # out of reach of a Ctrl-C
            )
            ours.callback(_end, self.process)
            weakref.finalize(self, ours.pop_all().close)

    def ask(self, job: tuple[bytes, Sequence[bytes]]) -> tuple[str, Sequence[bytes]]:
        requests: IO[bytes] | None = self.process.stdin
        assert requests is not None
        self._log.truncate(self._log.seek(0))  # the child writes at this same offset
        try:
            pickle.dump(job, requests)
            requests.flush()
            status, outputs = pickle.load(self._replies)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise BackendError(
                f"Arm's model ended with status {self.process.wait()}: {self.said()}"
            ) from None
        return status, outputs

    def said(self) -> str:
        """Since the last job began, less the warnings about versions that it gives for every file."""
        self._log.seek(0)
        lines = _NOISE.sub("", self._log.read().decode(errors="replace")).splitlines()
        return brief(
            " ".join(line for line in lines if "backward compatible" not in line) or "no message", 600
        )


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with contextlib.suppress(BrokenPipeError), process:
        pass
