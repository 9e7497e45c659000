"""Images get the normalization that a TFLite file's metadata states, from every command that reads them."""

import json
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from PIL import Image

import dinfer
from dinfer.cli.flags.planning import read_samples
from dinfer.ir.dialects.tflite.metadata import input_normalizations
from dinfer.ir.dialects.tflite.tables import schema
from dinfer.ir.graph import Quantization, TensorInfo
from dinfer.measure.verify import compare
from dinfer.options.model import LoadOptions
from tests.support import corpus
from tests.support.command import command
from tests.support.models import onnx_file, tflite_file, tflite_graph, tflite_layer
from tests.support.processes import run

PIXELS = np.random.default_rng(0).integers(0, 256, (1, 4, 5, 3), np.uint8)
CENTRED, BY_CHANNEL = ([127.5], [127.5]), ([120, 110, 100], [60, 50, 70])
FLOAT = np.dtype("float32"), None
UINT8, INT8 = ((np.dtype(name), Quantization((0.03125,), (10,))) for name in ("uint8", "int8"))
RAW = "gets pixels of 0 to 255"


def normalized(stated):
    return (PIXELS - np.float64(stated[0])) / stated[1]


def metadata(*subgraphs):
    """Each subgraph is a list, which has a mean and a std, or None, for each input."""
    builder = flatbuffers.Builder()

    def table(slot, *offsets, union=0):
        builder.StartObject(slot + len(offsets))
        for index, offset in enumerate(offsets):
            builder.PrependUOffsetTRelativeSlot(slot + index, offset, 0)
        builder.PrependUint8Slot(0, union, 0)
        return builder.EndObject()

    def vector(offsets):
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def tensor(stated):
        units = [table(1, table(1), union=3)]  # a score threshold, which is to be passed over
        if stated:
            options = table(0, *(builder.CreateNumpyVector(np.float32(each)) for each in stated))
            units.append(table(1, options, union=1))
        return table(4, vector(units))

    described = [table(2, vector(list(map(tensor, inputs)))) for inputs in subgraphs]
    builder.Finish(table(3, vector(described)), b"M001")
    return bytes(builder.Output())


def model_file(described, *kinds):
    """Its outputs y0, y1, ... are its inputs x0, x1, .... It has that subgraph twice."""
    tensors = {
        f"{side}{index}": TensorInfo(f"{side}{index}", dtype, PIXELS.shape, quantization)
        for side in "yx"
        for index, (dtype, quantization) in enumerate(kinds)
    }
    layers = [tflite_layer("RESHAPE", f"x{index} shape", f"y{index}") for index in range(len(kinds))]
    inputs, outputs = (" ".join(name for name in tensors if name[0] == side) for side in "xy")
    path = tflite_file(Path(), tflite_graph(inputs, outputs, layers, tensors, shape=np.int32(PIXELS.shape)))
    model, buffer, entry = (
        schema.ModelT.InitFromPackedBuf(path.read_bytes()),
        schema.BufferT(),
        schema.MetadataT(),
    )
    buffer.data, entry.name, entry.buffer = (
        np.frombuffer(described, np.uint8),
        "TFLITE_METADATA",
        len(model.buffers),
    )
    model.buffers, model.metadata, model.subgraphs = [*model.buffers, buffer], [entry], model.subgraphs * 2
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def outputs(line):
    return [
        np.reshape(output["data"], output["shape"]) for output in command(f"{line} --json").json["outputs"]
    ]


@pytest.fixture(autouse=True)
def image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS[0]).save("in.png")


@pytest.mark.parametrize(
    ("kind", "stated", "flags", "expected"),
    [
        (FLOAT, CENTRED, "", normalized(CENTRED)),
        (FLOAT, BY_CHANNEL, "", normalized(BY_CHANNEL)),
        (FLOAT, ([1, 2, 3], [4]), "", normalized(([1, 2, 3], [4]))),
        (FLOAT, CENTRED, "--scale 1", PIXELS),
        (FLOAT, BY_CHANNEL, "--std 255", PIXELS / 255),
        (FLOAT, None, "--scale 1", PIXELS),
        (FLOAT, ([0], [0]), "--scale 1", PIXELS),
        (UINT8, BY_CHANNEL, "", PIXELS),
        (UINT8, ([0], [32]), "-q", np.minimum(PIXELS.astype(int) + 10, 255)),
        (INT8, BY_CHANNEL, "", np.rint(normalized(BY_CHANNEL) * 32) + 10),
        (INT8, None, "", PIXELS.astype(int) - 128),
    ],
)
def test_what_an_input_gets(kind, stated, flags, expected, caplog):
    (got,) = outputs(f"run {model_file(metadata([stated]), kind)} -d in.png {flags}")
    np.testing.assert_allclose(got, expected, rtol=1e-6)
    assert RAW not in caplog.text


def test_each_input_and_each_subgraph_has_its_own():
    model = model_file(metadata([CENTRED, None, BY_CHANNEL], [None, CENTRED, None]), FLOAT, FLOAT, FLOAT)
    line, centred = f"run {model} -i x2,x0,x1 -d in.png,in.png,in.png", normalized(CENTRED)
    np.testing.assert_allclose(outputs(line), [centred, PIXELS, normalized(BY_CHANNEL)], rtol=1e-6)
    np.testing.assert_allclose(outputs(f"{line} -x 1"), [PIXELS, centred, PIXELS], rtol=1e-6)


def test_files_of_values_are_left_as_they_are(caplog):
    np.save("in.npy", PIXELS)
    got = outputs(f"run {model_file(metadata([CENTRED, None]), FLOAT, FLOAT)} -d in.npy,in.npy")
    np.testing.assert_array_equal(got, [PIXELS, PIXELS])
    assert not caplog.text


def test_one_line_says_that_a_float_input_got_plain_pixels(tmp_path):
    model = onnx_file(tmp_path, "(float[1, 4, 5, 3] x) => (float[1, 4, 5, 3] y) { y = Abs(x) }")
    result = run("run", model, "-d", "in.png,in.png", "--json")
    assert json.loads(result.stdout)["outputs"][0]["data"] == PIXELS.ravel().tolist()
    (line,) = result.stderr.splitlines()
    assert f"'x' {RAW}, since the model states no normalization" in line


@pytest.mark.parametrize(
    "described",
    [
        b"no flatbuffer",
        metadata([CENTRED])[:-40],
        metadata([CENTRED, CENTRED]),
        *(metadata([stated]) for stated in [([0], [0]), ([np.nan], [1]), ([], []), ([1, 2], [1, 2])]),
    ],
    ids=["other bytes", "cut short", "too many inputs", "zero", "nan", "empty", "other channels"],
)
def test_damaged_metadata_is_reported_and_not_used(described, caplog):
    np.testing.assert_array_equal(outputs(f"run {model_file(described, FLOAT)} -d in.png"), [PIXELS])
    assert f"{RAW}, since the model's metadata is damaged" in caplog.text


def test_no_damage_to_the_metadata_keeps_a_model_from_loading():
    sound = metadata([CENTRED, BY_CHANNEL])
    for place in range(len(sound)):
        for byte in (b"", b"\x00", b"\x7f", b"\xff"):
            assert len(input_normalizations(sound[:place] + byte + sound[place + 1 :], 0, 2)) == 2


def test_verify_and_samples_for_tuning_get_it_too(monkeypatch):
    model, seen, first_valid = model_file(metadata([BY_CHANNEL]), FLOAT), [], compare.first_valid
    monkeypatch.setattr(compare, "first_valid", lambda *given: seen.extend(given[1]) or first_valid(*given))
    assert command(f"verify {model} -d in.png").status == 0
    seen += read_samples(str(model), LoadOptions(), ["in.png"], None, None, None)
    np.testing.assert_allclose([inputs["x0"] for inputs in seen], [normalized(BY_CHANNEL)] * 2, rtol=1e-6)


def test_a_server_tells_its_clients(ray_address):
    model = model_file(metadata([BY_CHANNEL, BY_CHANNEL, CENTRED, None]), FLOAT, INT8, UINT8, FLOAT)
    np.savez("real.npz", **{f"x{index}": PIXELS / 100 for index in range(4)})
    images = "-d in.png,in.png,in.png,in.png"
    with dinfer.serve(model, replicas=1) as server:
        for flags in (f"{images} --scale 1/255", "-d real.npz -q", images):
            expected = outputs(f"run {model} {flags} -w expected.npz")
            np.testing.assert_array_equal(outputs(f"infer model -u {server.address} {flags}"), expected)
        load = f"loadtest model -u {server.address} {images} --expect expected.npz --warmup 0 --duration 0.5"
        assert command(load).status == 0


@pytest.mark.parametrize("name", ["v1_025_224_f32", "v1_025_128_uint8", "v2_224_int8"])
def test_published_classifiers_see_a_cat_with_no_flag(name):
    corpus.require()
    line = f"run {corpus.path(f'mobilenet_{name}.tflite')} -d {corpus.sample('cat.bmp')} --top 1 -N --json"
    ((best,),) = command(line).json["outputs"][0]["top"]
    assert best["label"] in ("tabby", "tiger cat", "Egyptian cat")
