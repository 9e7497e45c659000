"""The script that calls Arm's model. It imports nothing of dinfer's, and takes jobs until its input ends."""

import fcntl
import os
import pickle
import sys

import numpy as np


def main(replies_fd: int, lifeline_fd: int) -> None:
    # The model holds the GIL, so no thread could notice the parent's end. The pipe's closing sends SIGIO.
    fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)
    from tosa_tools.tosa_reference_model import run

    with open(replies_fd, "wb") as replies:
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            program, inputs = pickle.load(sys.stdin.buffer)
            try:
                outputs, status = run(
                    program, [np.frombuffer(x, np.uint8) for x in inputs], tosa_level="EIGHTK"
                )
                reply = status.name, [output.tobytes() for output in outputs]
            except (RuntimeError, ValueError) as error:
                print(error, flush=True)
                reply = "TOSA_ERROR", []
            pickle.dump(reply, replies)
            replies.flush()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
