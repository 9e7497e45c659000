"""The `dinfer` command, called in this process."""

import contextlib
import io
import json
import shlex
import sys
from dataclasses import dataclass
from unittest import mock

from dinfer.cli.main import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def command(line):
    """What dinfer logs is not in `err`: pytest's `caplog` has it."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["dinfer", *shlex.split(line)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())
