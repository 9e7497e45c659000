"""A worker in a child process that runs another Python."""

import contextlib
import json
import os
import pickle
import select
import signal
import subprocess
import threading

from dinfer.backend.registry import BackendChoice
from dinfer.errors import BackendError, UsageError, brief
from dinfer.runtime.notice import Notice
from dinfer.runtime.settings import WorkerSettings, seconds_to_finalize

_START_SECONDS, _STOP_SECONDS = 120.0, 2.0


class WorkerProcess:
    """It is used as a Worker is. The child ends with this process, however that ends.

    Its arguments, and so the token, go through a pipe that only these two processes have.
    """

    def __init__(
        self, python: str, choice: BackendChoice, host: str, port: int, token: str, settings: WorkerSettings
    ) -> None:
        self._label = f"The worker for {choice.name!r} in {python}"
        self._stop_seconds = _STOP_SECONDS + seconds_to_finalize(choice.kind)
        try:
            self._process = subprocess.Popen(
                [python, "-P", "-m", __package__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={"GRPC_VERBOSITY": "NONE", "PYTHONUNBUFFERED": "1"} | dict(os.environ),
                start_new_session=True,  # a Ctrl-C is for the parent, which may still have requests to finish
            )
        except OSError as error:
            raise BackendError(f"{self._label} cannot be started: {error.strerror}.") from None
        threading.Thread(target=self._end_its_children, name="dinfer-child", daemon=True).start()
        try:
            self.address = self._start(
                pickle.dumps((choice.environment, (choice, host, port, token, settings)))
            )
        except BaseException:
            self.close()
            raise

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def leave(self, notice: Notice) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError, ValueError, subprocess.TimeoutExpired):  # it is closed
            self._process.stdin.write(pickle.dumps(notice))
            self._process.stdin.flush()
            self._process.wait(notice.handover_seconds + notice.drain_seconds + self._stop_seconds)
        self.close()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process as process:
            assert process.stdin is not None
            try:
                process.stdin.close()
                process.wait(self._stop_seconds)
            except (BrokenPipeError, subprocess.TimeoutExpired):
                process.kill()

    def _end_its_children(self) -> None:
        """After a crash they would stay, and those that were forked would keep its port open."""
        with contextlib.suppress(ChildProcessError):  # it leaves the status for `is_alive` to take
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _start(self, arguments: bytes) -> str:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None
        assert replies is not None
        with contextlib.suppress(BrokenPipeError):
            requests.write(arguments)
            requests.flush()
        waiting = select.poll()
        waiting.register(replies, select.POLLIN)
        if not waiting.poll(_START_SECONDS * 1000):
            raise BackendError(f"{self._label} did not start within {_START_SECONDS:.0f} s.")
        try:
            reply = json.loads(replies.read().splitlines()[-1])
        except (IndexError, ValueError):
            raise BackendError(f"{self._label} ended as it started. Is dinfer installed there?") from None
        if reply.get("kind") == UsageError.__name__:
            raise UsageError(reply["error"])
        if "error" in reply:
            raise BackendError(f"{self._label} failed to start: {brief(reply['error'])}")
        return str(reply["address"])
