"""The README and the tutorial work as they are written."""

import json
import os
import sys

import numpy as np
import onnxruntime
import pytest

from tests.manual.follow import shows
from tests.manual.pages import fences
from tests.support.models import minilm
from tests.support.processes import ROOT, loopback_only, run


@pytest.mark.parametrize(("page", "steps"), [("README.md", 2), ("docs/getting-started.md", 10)])
def test_the_commands_print_what_the_page_shows(page, steps, tmp_path):
    minilm()
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    env = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT), "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    first, *rest = *loopback_only(), sys.executable, "-m", "tests.manual.follow", ROOT / page
    result = run(*rest, command=first, env=env, cwd=tmp_path)
    assert result.stdout == f"Followed {steps} steps.\n", result.stdout + result.stderr


def test_the_readmes_answer_is_onnxruntimes():
    inputs = json.loads((ROOT / "examples" / "sentence.json").read_text())
    (answer,) = onnxruntime.InferenceSession(minilm()).run(None, inputs)
    shown = fences(ROOT / "README.md")[-1][1]

    def printed(array):
        return f"last_hidden_state: float32 {list(array.shape)}\n{np.array2string(array)}"

    assert shows(printed(answer), shown)
    assert not shows(printed(answer + 0.001), shown)
    assert not shows(printed(answer[:, :9]), shown)
