"""Every kind of text file that users give is decoded in the same way."""

import json
import zipfile
from dataclasses import dataclass
from typing import Any

import pytest

import dinfer
from dinfer.compiler.planner.plan import Stage
from dinfer.compiler.planner.saved import SavedBackend, SavedPartition, SavedPlan, read_plan
from dinfer.ir.graph import STRING, TensorInfo
from dinfer.ir.tensorfiles import read_tensor
from dinfer.ir.tensorfiles.labels import packed_labels, read_labels
from dinfer.runtime.wire.tokens import configured_token
from dinfer.serving.repository import Folder
from dinfer.tools.loadtest.report_files import gather
from tests.support.models import onnx_file
from tests.support.processes import ROOT, run
from tests.support.repositories import put

WORD = "café"
PLAN = SavedPlan(
    backends=(SavedBackend("mock", "mock"),),
    stages=(Stage("mock", (0,), 1.0),),
    partitions=(SavedPartition(0, ("layer",)),),
    notes=(WORD,),
)
REPORT = json.loads((ROOT / "tests" / "tools" / "loadtest" / "report-version-1.json").read_text())
REPORT["settings"]["model"] = WORD


def strings(path):
    return read_tensor(path, TensorInfo("x", STRING, (1,)))[0].decode()


def configuration(path):
    labelled = 'output { name: "y" data_type: TYPE_FP32 dims: 1 label_filename: "classes.txt" }'
    put(path.parent, {"1/model.onnx": b"x"} | ({"config.pbtxt": labelled} if path.suffix == ".txt" else {}))
    repository = Folder(path.parent.parent)
    repository.scan()
    return repository.entry("m").configuration


@dataclass
class Kind:
    name: str
    text: str
    read: Any
    expected: Any = WORD


KINDS = [
    Kind("x.txt", f"{WORD}\r\n", strings),
    Kind("x.json", f'["{WORD}"]', strings),
    Kind("labels.txt", f"tea\r\n{WORD}\r\n", lambda path: read_labels(path).names[1]),
    Kind("classes.txt", WORD, lambda path: configuration(path).policy["labels"]["y"].names[0]),
    Kind(
        "config.pbtxt", f"# {WORD}\nmax_batch_size: 3", lambda p: configuration(p).listing.max_batch_size, 3
    ),
    Kind("dinfer.yaml", f"# {WORD}\nmax_batch: 3", lambda path: configuration(path).policy["max_batch"], 3),
    Kind("plan.json", json.dumps(json.loads(PLAN.to_json()), ensure_ascii=False), read_plan, PLAN),
    Kind("report.json", json.dumps(REPORT, ensure_ascii=False), lambda p: gather([str(p)]).settings.model),
    Kind("token", "secret\N{NO-BREAK SPACE}\r\n", configured_token, "secret"),
]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)


def saved(folder, kind, data):
    put(folder / "m", {kind.name: data})
    return folder / "m" / kind.name


@every_kind
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), *(("\ufeff", each) for each in ("utf-8", "utf-16le", "utf-16be"))]
)
def test_utf8_and_marked_utf16_are_read(tmp_path, kind, mark, encoding):
    assert kind.read(saved(tmp_path, kind, (mark + kind.text).encode(encoding))) == kind.expected


@every_kind
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_line_end_will_do(tmp_path, kind, end):
    assert kind.read(saved(tmp_path, kind, end.join(kind.text.splitlines()).encode())) == kind.expected


@every_kind
@pytest.mark.parametrize("encoding", ["latin-1", "utf-16le", "utf-32"])
def test_any_other_encoding_is_an_error_that_names_the_file(tmp_path, kind, encoding):
    with pytest.raises(dinfer.Error, match=f"{kind.name} is not UTF-8 text"):
        kind.read(saved(tmp_path, kind, kind.text.encode(encoding)))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"tea\ncaf\xe9\n", "is not UTF-8 text: line 2 does not decode"),
        ("\ufefftea\nmilk".encode("utf-16le")[:-1], "is not UTF-16-LE text: line 2 does not decode"),
        ("tea".encode("utf-16le"), "it has NUL bytes"),
        (b"\r\n", "is empty"),
    ],
)
def test_the_error_says_what_is_wrong(tmp_path, data, problem):
    (tmp_path / "labels.txt").write_bytes(data)
    with pytest.raises(dinfer.Error, match=problem):
        read_labels(tmp_path / "labels.txt")


def test_labels_that_are_packed_in_a_model_must_decode_too(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.tflite", "w") as archive:
        archive.writestr("labels.txt", WORD.encode("latin-1"))
    with pytest.raises(dinfer.Error, match=r"labels\.txt in .*model\.tflite is not UTF-8 text"):
        packed_labels(tmp_path / "model.tflite")


def test_a_label_is_printed_in_a_locale_that_lacks_its_letters(tmp_path):
    model = onnx_file(tmp_path, "(float[2] x) => (float[2] y) { y = Abs(x) }")
    (tmp_path / "labels.txt").write_bytes(f"tea\n{WORD}".encode())
    result = run("run", model, "--labels", tmp_path / "labels.txt", env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, "caf\\xe9" in result.stdout) == (0, True)
