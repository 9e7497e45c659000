"""The child of a WorkerProcess: one worker, for as long as the parent keeps its standard input open."""

import contextlib
import json
import os
import pickle
import signal


def main() -> None:
    from_parent = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or a command that a model runs would wait for input
    with open(os.dup(1), "w") as reply:
        os.dup2(2, 1)  # whatever an engine prints must not pass for the reply
        try:
            from dinfer.backend.environments import started_in
            from dinfer.backend.registry import installed
            from dinfer.runtime.notice import Notice, Notices
            from dinfer_workers.worker import Worker

            environment, (choice, host, port, token, settings) = pickle.load(from_parent)
            if choice.kind not in installed():
                raise LookupError(f"the backend {choice.kind!r} is not installed there")
            started_in.add(environment)
            worker = Worker(choice, host, port, token, settings, owns_process=True)
        except Exception as error:
            json.dump({"kind": type(error).__name__, "error": str(error)}, reply)
            return
        json.dump({"address": worker.address}, reply)

    def leave(notice: Notice) -> None:
        worker.leave(notice)
        _end()

    notices = Notices(leave)
    with contextlib.suppress(EOFError):
        notices.give(pickle.load(from_parent))
    from_parent.read()
    worker.close()
    _end()


def _end() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)  # with any threads and processes of an engine or a model


main()
