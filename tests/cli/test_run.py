import json
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import dinfer
from dinfer.backend import registry
from dinfer.ir.graph import Quantization, TensorInfo
from dinfer.tools.run.iterations import Iteration, Timings, iterate
from tests.support.command import command
from tests.support.models import onnx_file, tflite_file, tflite_graph, tflite_layer
from tests.support.processes import run, running

PAIR = "(float[n, 2] x, float[n, 2] z) => (float[n, 2] y, float[n, 2] a) { a = Sub(x, z) y = Add(a, a) }"
FILES = {"x.txt": "5 7", "z.txt": "1 2", "ones.txt": "1 1 1 1", "raw.txt": "14 20", "real.txt": "2 5"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """pair.onnx, and model.tflite, which doubles a quantized input and then doubles it again."""
    onnx_file(tmp_path, PAIR, name="pair")
    tensors = {n: TensorInfo(n, np.dtype("uint8"), (1, 2), Quantization((0.5,), (10,))) for n in "xhy"}
    layers = [tflite_layer("ADD", "x x", "h", "AddOptions"), tflite_layer("ADD", "h h", "y", "AddOptions")]
    tflite_file(tmp_path, tflite_graph("x", "y", layers, tensors))
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def values(line):
    return [(each["name"], each["data"]) for each in command(f"run {line} --json").json["outputs"]]


def test_an_execute_network_script_runs_as_it_is():
    line = "-m model.tflite -f tflite-binary -c CpuAcc -c CpuRef -i x -d raw.txt -o y -w y.txt -I 2 -n"
    result = run("run", *line.split())
    assert result.returncode == 0
    assert re.fullmatch(
        r"Load time: [\d.]+ ms \(litert\)\n(y: 26 50 \nInference time: [\d.]+ ms\n){2}Latency of 2 runs .*\n",
        result.stdout,
    )
    assert result.stderr.count("is ignored") == result.stderr.count("\n") == 2
    assert Path("y.txt").read_text() == "y, QAsymmU8 : 26 50 "


def test_a_run_imports_no_ray_grpc_or_other_format():
    imports = run("-X", "importtime", "-m", "dinfer", "run", "model.tflite", command=sys.executable)
    assert "y: 0 0" in imports.stdout
    assert not {"ray", "grpc", "onnx", "onnxruntime", "PIL"} & set(imports.stderr.split())


def test_long_forms():
    result = command(
        "run --model-path model.tflite --compute CpuRef --input-name x --input-tensor-data real.txt "
        "--output-name y --write-outputs-to-file y.txt --input-tensor-shape 1,2 --iterations 3 "
        "--thread-pool-size 2 --number-of-threads 1 --quantize-input --dequantize-output "
        "--do-not-print-output "
        "--threshold-time 0 --compare-output-with-backend CpuAcc --compare-with-tflite --subgraph-number 0 "
        "--print-intermediate-layers --print-intermediate-layers-to-file --event-based-profiling "
        "--visualize-optimized-model --json"
    ).json
    assert (result["backends"], len(result["times_ms"]), len(result["comparisons"])) == (["reference"], 3, 2)
    assert result["files"] == ["model.dot", "model.layers.jsonl"]
    assert "data" not in result["outputs"][0]
    assert Path("y.txt").read_text() == "y, Float32 : 8.0 20.0 "


def test_each_flag_with_no_meaning_gets_one_line():
    with_value = "-f -y -z -b -T -j -k -u --file-format --tuning-level --tuning-path --MLGOTuningFilePath "
    with_value += "--cached-network-filepath"
    without = "-n -a -g -R --timeline-profiling --save-cached-network --serialize-to-armnn --bf16-turbo-mode "
    without += "--output-network-details-only --enable-fast-math --infer-output-shape --parse-unsupported "
    without += "--allow-expanded-dims --import-inputs-if-aligned"
    result = command(f"run model.tflite -d raw.txt {with_value.replace(' ', ' 0 ')} 0 {without}")
    assert "y: 26 50 \n" in result.out
    noticed = [line.partition(" is ignored: ")[0].split("/")[0] for line in result.err.splitlines()]
    assert sorted(noticed) == sorted(f"{with_value} {without}".split())


def test_inputs_by_order_name_and_shape():
    assert values("pair.onnx -d x.txt,z.txt") == [("y", [8, 10]), ("a", [4, 5])]
    assert values("pair.onnx -d 'x.txt, z.txt' -i z,x -o a") == [("a", [-4, -5])]
    assert values("pair.onnx -d ones.txt -d z.txt -s 2,2:1,2 -o a") == [("a", [0, -1, 0, -1])]
    assert values("pair.onnx -s 3,2:1,2 -o a") == values("pair.onnx --shape x=3,2 -o a") == [("a", [0] * 6)]


def test_one_file_may_hold_all_inputs_or_outputs():
    np.savez("named.npz", z=[[1, 2]], x=[[5, 7]])
    np.savez("plain.npz", [[5, 7]], [[1, 1]])
    Path("named.json").write_text('{"z": [0, 0], "x": [5, 7]}')
    line = "pair.onnx -d named.npz,plain.npz,named.json"
    assert values(f"{line} -o a") == [("a", [4, 5]), ("a", [4, 6]), ("a", [5, 7])]
    assert command(f"run {line} -w last.npz").status == 0
    assert {name: a.tolist() for name, a in np.load("last.npz").items()} == {"y": [[10, 14]], "a": [[5, 7]]}


@pytest.mark.parametrize("at_once", [0, 3])
def test_iterations_cycle_through_input_sets_and_output_files(at_once):
    result = command(f"run pair.onnx -d x.txt,z.txt,z.txt,x.txt -w 0.txt,1.txt,2.txt -I 4 -N -P {at_once}")
    assert (result.out.count("Inference time"), "y: " in result.out) == (4, False)
    assert [Path(f"{n}.txt").read_text() for n in range(3)] == [
        "y, Float32 : -8.0 -10.0 ",  # iteration 3
        "a, Float32 : -4.0 -5.0 ",
        "a, Float32 : 4.0 5.0 ",  # iteration 2
    ]


def test_lanes_run_at_once_and_results_keep_their_order():
    together = threading.Barrier(3, timeout=30)

    def lane(inputs):
        together.wait()
        return inputs

    assert [each.outputs for each in iterate([lane] * 3, "ab", 9)] == list("ababababa")


def test_percentiles_are_measured_times():
    timings = Timings()
    for number in range(100, 0, -1):
        timings.add(Iteration(number, 0, {}, 200 * number, 201 * number))
    assert timings.latency() == {"min": 1e3, "p50": 5e4, "p90": 9e4, "p99": 99e3, "max": 1e5, "mean": 50.5e3}
    assert timings.per_second() == 100 / 5050


def test_fp16_changes_the_answer(folder):
    onnx_file(folder, "(float[1, 2] x) => (float[1, 1] y) { y = MatMul(x, w) }", w=np.float32([[2049], [0]]))
    assert values("model.onnx -d z.txt") == [("y", [2049])]
    assert values("model.onnx -d z.txt --fp16-turbo-mode") == [("y", [2048])]


def test_an_absent_backend_is_skipped_if_another_remains(monkeypatch, caplog):
    present = {name: entry for name, entry in registry.installed().items() if name != "cuda"}
    monkeypatch.setattr("dinfer.tools.run.backends.installed", lambda: present)
    assert command("run pair.onnx -c GpuAcc,CpuAcc -O GpuAcc.a=1 --json").json["backends"] == ["onnxruntime"]
    assert "'cuda' (GpuAcc) is absent: it is not installed" in caplog.text
    alone = command("run pair.onnx -c GpuAcc")
    assert (alone.status, "No backend is left" in alone.err) == (1, True)


def test_a_backend_with_no_device_is_absent(monkeypatch, caplog):
    def device(_):
        raise dinfer.Error("no board is plugged in")

    monkeypatch.setattr(registry.load_class("mock"), "device", device)
    assert command("run pair.onnx -c mock,CpuRef --no-fallback --json").json["backends"] == ["reference"]
    assert "no board is plugged in. It is skipped" in caplog.text


@pytest.mark.parametrize("suffix", [".txt", ".npy", ".json", ".pb"])
@pytest.mark.parametrize("real", ["", "-l"])
def test_outputs_compare_equal_with_earlier_files(suffix, real):
    assert command(f"run model.tflite -d raw.txt -w y{suffix} {real}").status == 0
    result = command(f"run model.tflite -d raw.txt --compare-output y{suffix} {real}")
    assert (result.status, "Byte level root mean square error: 0\n" in result.out) == (0, True)


def test_a_failed_comparison_exits_1_and_keeps_the_files():
    Path("y.txt").write_text("y, QAsymmU8 : 26 53 ")
    result = command("run model.tflite -d raw.txt -C y.txt -w y.txt")
    assert result.status == 1
    assert "y: FAILED, 3 steps at [0, 1]" in result.out
    assert f"Tolerance: 1 step\nByte level root mean square error: {4.5**0.5:g}\n" in result.out
    assert Path("y.txt").read_text() == "y, QAsymmU8 : 26 53 "
    assert command("run model.tflite -d raw.txt -C y.txt --tolerance-steps 3").status == 0


def test_every_iteration_is_compared():
    Path("near.txt").write_text("4 5.01")
    line = "run pair.onnx -d x.txt,z.txt -o a -C a.txt,near.txt -I 3 --json"
    Path("a.txt").write_text("4 5")
    result = command(line)
    (finding,) = json.loads(result.out)["comparisons"][0]["outputs"]
    assert (result.status, finding["iteration"], finding["tolerance"]) == (1, 1, "0.0001 of peak + 1e-06")
    assert command(f"{line} --tolerance 0.01").json["passed"]


def test_b_and_a_really_run_something_else(monkeypatch):
    from dinfer_workers.backends.litert import backend as litert

    read = litert._Instance.read
    monkeypatch.setattr(litert._Instance, "read", lambda self, index: read(self, index) + 5)
    for flags, status in (("-B CpuRef", 1), ("-A", 1), ("-c CpuRef -B CpuAcc", 1), ("-c CpuRef -A", 0)):
        assert command(f"run model.tflite -d raw.txt {flags}").status == status


def test_an_exceeded_threshold_exits_1():
    line = "run pair.onnx -c mock,CpuRef --keep-slivers -O mock.layer_ms=20 -w out.npz -r"
    result = command(f"{line} 5")
    assert (result.status, Path("out.npz").exists()) == (1, False)
    assert "1 of 1 runs took longer than the threshold of 5 ms" in result.err
    assert command(f"{line} 100000").status == 0


def test_intermediate_layers():
    printed = command("run model.tflite -d raw.txt -N -p -F -l").out
    lines = Path("model.layers.jsonl").read_text()
    assert printed.endswith(lines)
    keys = ("layerName", "shape", "min", "max", "data")
    assert [[json.loads(line)[key] for key in keys] for line in lines.splitlines()] == [
        ["h", [1, 2], 4, 10, [4, 10]],
        ["y", [1, 2], 8, 20, [8, 20]],
    ]


def test_profiles_and_pictures():
    line = "run pair.onnx -c mock,CpuRef --keep-slivers -I 3 -N"
    out = command(f"{line} --output-network-details --trace trace.json -v").out
    profile = json.loads(out[out.index("{") :])
    assert [(each["backend"], each["run"]["count"]) for each in profile["partitions"]] == [
        ("reference", 3),
        ("mock", 3),
    ]
    assert [(each["op"], len(each["inputs"])) for each in profile["network"]] == [
        ("onnx.Sub", 2),
        ("onnx.Add", 1),
    ]
    assert json.loads(Path("trace.json").read_text())["traceEvents"]
    assert Path("pair.dot").read_text().startswith("digraph")
    table = command(f"{line} --profile --counters 0.01").out
    assert re.search(r"MemCopy.*inferences run +\d+ +0 +3\n", table, re.DOTALL)


def test_top_classes_with_labels():
    Path("labels.txt").write_text("cat\n\x1b[31mdog\n")
    out = command("run model.tflite -d raw.txt --top 1 --labels labels.txt").out
    assert re.search(r"y:\n +1 +20 +\\x1b\[31mdog\nInference", out)


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ("", 2, "Give one model"),
        ("pair.onnx -c Foo,CpuRef,Bar", 2, "Unknown backend 'Foo', 'Bar'"),
        ("pair.onnx -O mock.layer_ms=1", 2, "must be BACKEND.KEY, for one of 'onnxruntime', 'reference'"),
        ("pair.onnx -d x.txt,z.txt -i x.txt,z.txt", 1, "no input 'x.txt'; it takes 'x', 'z'"),
        ("pair.onnx -o y.txt", 1, "no output 'y.txt'; it gives 'y', 'a'"),
        ("pair.onnx -d x.txt -i x", 2, "-i must name every input, but lacks 'z'"),
        ("pair.onnx -d x.txt,z.txt,x.txt", 2, "one file for each input ('x', 'z'), but has 3"),
        ("pair.onnx -d z.json,x.txt", 2, "z.json holds 'z' but stands in the place of 'x'"),
        ("pair.onnx -d x.txt,.", 1, ". is a folder; expected a file"),
        ("pair.onnx -d x.txt,absent.txt", 1, "Cannot read absent.txt: No such file"),
        ("pair.onnx -d ''", 2, "-d names no file"),
        ("pair.onnx -s 1,3:1,2", 2, "-s gives [1, 3] for 'x', which is [n, 2]"),
        ("pair.onnx -s 1,2", 2, "-s needs one shape for each input"),
        ("pair.onnx -s 99999999999,2:1,2", 1, "over the limit of 2 GiB"),
        ("pair.onnx -w x.txt", 2, "-w needs its own file for each output ('y', 'a')"),
        ("pair.onnx -w x.txt,absent/a.txt", 1, "Cannot write absent/a.txt: there is no folder absent"),
        ("pair.onnx -C x.txt,absent.txt", 1, "Cannot read absent.txt"),
        ("pair.onnx -A", 2, "pair.onnx is not TFLite"),
        ("pair.onnx -x 1", 2, "has no subgraph 1"),
        ("model.tflite -x 1", 2, "has no subgraph 1; it has 1"),
        ("model.tflite -d ones.txt -w x.txt", 1, "ones.txt has 4 values, but 'x' [1, 2] takes 2"),
        ("model.tflite -d raw.txt --scale 1/255", 2, "apply to images"),
        ("model.tflite --std 1/0", 2, "--std takes a number"),
        ("model.tflite --labels x.txt -w z.txt", 1, "x.txt has 1 label, but 'y' has 2 classes"),
    ],
)
def test_a_mistake_is_explained_and_changes_no_file(folder, arguments, status, expected):
    Path("z.json").write_text('{"z": [1, 2]}')
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = command(f"run {arguments}")
    assert (result.status, "Inference time" in result.out) == (status, False)
    assert expected in result.err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_on_a_standalone_worker():
    with running("worker", "-c", "mock", "--listen", "127.0.0.1:0") as worker:
        line = f"run pair.onnx -d x.txt,z.txt --remote {worker.address} -B CpuRef -I 4 -P 2 -p -e --json"
        result = command(f"{line} --keep-slivers").json
    assert result["backends"] == ["onnxruntime", "mock"]
    assert [each["data"] for each in result["outputs"]] == [[8, 10], [4, 5]]
    assert worker.pid in [each["pid"] for each in result["profile"]["workers"]]


def test_on_ray(ray_address):
    result = run(*f"run pair.onnx -d x.txt,z.txt --ray {ray_address} --stages 2 -e --json".split())
    report = json.loads(result.stdout)
    assert [each["data"] for each in report["outputs"]] == [[8, 10], [4, 5]]
    assert len({each["pid"] for each in report["profile"]["workers"]}) == 3


@pytest.mark.parametrize("flags", ["--trace model.tflite", "-w y.json --trace ./y.json", "-r nan"])
def test_flags_that_would_lose_something_are_refused(flags):
    before = Path("model.tflite").read_bytes()
    assert command(f"run model.tflite {flags}").status == 2
    assert Path("model.tflite").read_bytes() == before
