import re

import pytest

from tests.support.processes import ROOT


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("place", range(len(blocks("reference/python.md"))))
def test_an_example_prints_what_its_comments_say(place, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = blocks("reference/python.md")[place]
    exec("import numpy as np\nimport dinfer\n" + code, {})
    promised = re.findall(r"print\(.*\)\s+# (.*)", code)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised
