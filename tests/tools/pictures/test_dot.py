"""Graphviz is the judge."""

import subprocess
from xml.etree import ElementTree

from dinfer.tools.pictures import plan_to_dot
from tests.support.browser import require_program
from tests.tools.pictures.plans import ODD_NAMES, chain_file, odd_plan, split_plan

SVG = "{http://www.w3.org/2000/svg}"


def drawn(plan):
    """For each kind of thing that Graphviz draws, the lines of text on each."""
    command = [require_program("dot"), "-Tsvg"]
    done = subprocess.run(command, input=plan_to_dot(plan).encode(), capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    groups = list(ElementTree.fromstring(done.stdout).iter(f"{SVG}g"))
    return {
        kind: [[text.text for text in g.iter(f"{SVG}text")] for g in groups if g.get("class") == kind]
        for kind in ("cluster", "node", "edge")
    }


def test_partitions_layers_and_boundaries_are_drawn(tmp_path):
    picture = drawn(split_plan(chain_file(tmp_path, ["Sin", "Tanh", "Cos"], ["a", "b", "c"])))
    assert picture["cluster"] == [
        ["Partition 0, stage 0", "mock"],
        ["Partition 1, stage 1", "reference"],
        ["Partition 2, stage 0", "mock"],
    ]
    copy = ["MemCopy", "1 KiB"]
    nodes = [["Input", "x"], ["Sin", "a"], copy, ["Tanh", "b"], copy, ["Cos", "c"], ["Output", "c"]]
    assert sorted(picture["node"]) == sorted(nodes)
    assert [text.strip() for (text,) in picture["edge"]] == ["float32 [1, 256]"] * 6


def test_names_stay_text(tmp_path):
    shown = {lines[1] for lines in drawn(odd_plan(tmp_path))["node"] if lines[0] in ("Sin", "Tanh")}
    escaped = "bell\\x07 line\\n escape\\x1b[31m reversed\\u202e"
    assert shown == {name if name.isprintable() else escaped for name in ODD_NAMES}


def test_a_very_long_name_is_shortened(tmp_path):
    picture = drawn(split_plan(chain_file(tmp_path, ["Tanh"], ["start" + "&" * 50_000 + "end"])))
    (name,) = (lines[1] for lines in picture["node"] if lines[0] == "Tanh")
    assert (name[:5], name[-3:], len(name)) == ("start", "end", 60)
