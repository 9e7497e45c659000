"""Triton's load tool, as scripts/install_perf_analyzer.sh installs it."""

import os
import re
import shutil

import pytest

from tests.support.processes import ROOT, run

_INSTALLED = ROOT / ".venv" / "perf_analyzer" / "run"


def perf_analyzer(*arguments):
    """Its report, once it has ended well and complained of nothing."""
    program = _INSTALLED if _INSTALLED.exists() else shutil.which("perf_analyzer")
    if program is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("no perf_analyzer: run scripts/install_perf_analyzer.sh")
    result = run(*arguments, command=program)
    report = result.stdout + result.stderr
    assert result.returncode == 0, report
    assert not re.search("error|fail|unable", report, re.I), report
    return report
