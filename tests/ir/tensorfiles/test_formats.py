import io
import json
import os
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx import numpy_helper

from dinfer.errors import Error, InputError
from dinfer.ir.graph import Quantization, TensorInfo
from dinfer.ir.graph.strings import string_array
from dinfer.ir.tensorfiles import read_tensor, write_tensors

SUFFIXES = (".txt", ".csv", ".npy", ".npz", ".json", ".pb", ".bin")
DTYPES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "float32", "float64", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn),
]


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def write_and_read(path, array, name="y"):
    info = TensorInfo(name, array.dtype, array.shape)
    write_tensors({path: [(info, array)]})
    return read_tensor(path, info)


def assert_same_bits(got, array):
    """But for which NaN it is."""
    assert (got.dtype, got.shape) == (array.dtype, array.shape)
    with np.errstate(invalid="ignore"):
        numbers = np.asarray(array == array)
        np.testing.assert_array_equal(got == got, numbers)
    assert got[numbers].tobytes() == array[numbers].tobytes()


@pytest.mark.parametrize("dtype", list(map(np.dtype, DTYPES)), ids=str)
@settings(max_examples=8)
@given(shape=arrays.array_shapes(min_dims=0, max_dims=3, min_side=0), seed=st.integers(0, 2**32))
@example(shape=(40, 25), seed=0)
def test_every_format_reads_back_exactly(folder, dtype, shape, seed):
    noise = np.frombuffer(np.random.default_rng(seed).bytes(int(np.prod(shape)) * dtype.itemsize), np.uint8)
    array = (noise > 127 if dtype.kind == "b" else noise.view(dtype)).reshape(shape)
    for suffix in SUFFIXES:
        assert_same_bits(write_and_read(folder / f"y{suffix}", array), array)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(2**16, dtype=np.uint16).view(np.float16),
        np.array([0x15AE43FD, 0x15AE43FE, 1, 0x7F7FFFFF, 0x80000000], np.uint32).view(np.float32),
        np.array([1 + 2j, -0.1j, complex(np.inf, 3)], np.complex64),
        np.array([-8, 7], ml_dtypes.int4),
    ],
    ids=["every float16", "float32 that rounds twice", "complex", "int4"],
)
def test_hard_values_read_back_from_text(folder, array):
    for suffix in (".txt", ".json"):
        assert_same_bits(write_and_read(folder / f"y{suffix}", array), array)


@settings(max_examples=30)
@given(st.lists(st.binary(max_size=8) | st.text(max_size=8).map(str.encode), max_size=4), st.text(max_size=8))
def test_any_strings_and_any_name_read_back(folder, strings, name):
    array = string_array(strings, (len(strings),))
    for suffix in (".txt", ".json", ".pb"):
        assert write_and_read(folder / f"y{suffix}", array, name).tolist() == strings


def test_other_programs_read_what_is_written(folder):
    array = np.array([[1.5, -2], [0.1, np.inf]], np.float32)
    info = TensorInfo("file", array.dtype, array.shape)
    write_tensors({folder / f"y{suffix}": [(info, array)] for suffix in SUFFIXES})
    assert (folder / "y.txt").read_text() == "file, Float32 : 1.5 -2.0 0.1 inf "
    for got in (
        np.loadtxt(folder / "y.csv", np.float32, delimiter=","),
        np.load(folder / "y.npy"),
        np.load(folder / "y.npz")["file"],
        np.array(json.loads((folder / "y.json").read_text())["outputs"][0]["data"], np.float32).reshape(2, 2),
        numpy_helper.to_array(onnx.load_tensor(folder / "y.pb")),
        np.fromfile(folder / "y.bin", np.float32).reshape(2, 2),
    ):
        np.testing.assert_array_equal(got, array, strict=True)


GRID = np.arange(6).reshape(2, 3)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.npy", npy(GRID)),
        ("in.npy", npy(np.asfortranarray(GRID, ">f8"))),
        ("in.npy", npy(GRID.ravel())),
        ("in.npy", npy(GRID.reshape(1, 2, 1, 3))),
        ("no_extension", npy(GRID)),
        ("in.JSON", json.dumps(GRID.tolist()).encode("utf-16")),
        ("in.json", '{"other": [9], "x": [0, 1, 2, 3, "4", 5.0]}'),
        ("in.json", '{"inputs": [{"name": "x", "shape": [2, 3], "data": [0, true, 2, 3, 4, 5]}]}'),
        ("in.raw", GRID.astype(np.float32).tobytes()),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_values_take_the_type_and_shape_of_the_input(read, name, content):
    got = read(content, ("batch", 2, 3), name=name)
    np.testing.assert_array_equal(got, GRID[None].astype(np.float32), strict=True)


def zipped(name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("in.npy", npy(GRID.T), "has the shape [3, 2]; expected 'x' [2, 3]"),
        ("in.npy", npy(np.arange(7)), "has 7 values, but 'x' [2, 3] takes 6"),
        ("in.npy", npy(GRID * 100), "has 200 at [0, 2], which is outside the range of int8"),
        ("in.npy", npy(GRID / 2), "has 0.5 at [0, 1], which is not a whole number"),
        ("in.npy", npy(GRID.astype(str)), "holds string values; expected int8"),
        ("in.npy", npy(np.array([{}])), "holds Python objects"),
        ("in.npy", npy(GRID)[:-1], "has 47 bytes of values, but int64 [2, 3] takes 48"),
        ("in.npy", b"1 2 3", "is not a .npy file"),
        ("in.npz", zipped("model/data.pkl"), "is a zip archive with 'model/data.pkl' in it"),
        ("in.pb", b"\xff\xff", "is not an ONNX tensor"),
        ("in.bin", bytes(5), "has 5 values, but 'x' [2, 3] takes 6"),
        ("in.png", b"<html>", "is not an image"),
        ("in.json", "[[0, 1, 2],\n[3, 4 5]]", "in.json, line 2: this is not JSON at column 7"),
        ("in.json", "[[0, 1, 2], [3, 4]]", "has a list of 2 at [1], where the first list has 3 values"),
        ("in.json", "[0, 1, 2, 3, null, 5]", "has null at [4], which is not a number"),
        ("in.json", "[0, 1, 2, 3, [4], 5]", "has a list at [4], which is not a number"),
        ("in.json", '{"x": [1], "x": [2]}', "has 'x' twice"),
        ("in.json", '{"a": [1], "b": [2]}', "has no tensor 'x'; it has 'a', 'b'"),
        ("in.json", '{"shape": [2, 3], "data": [1]}', "has 1 value as [1], but states the shape [2, 3]"),
        ("in.json", "[" * 100_000, "is not JSON"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused(read, name, content, expected):
    with pytest.raises(InputError) as raised:
        read(content, (2, 3), "int8", name)
    assert name in str(raised.value)
    assert expected in str(raised.value)


def test_floats_for_a_quantized_input_need_the_flag_even_if_whole(read):
    per_row = Quantization((0.5, 0.25), (0, 1), axis=0)
    with pytest.raises(InputError, match="add -q"):
        read(npy(GRID * 1.0), (2, 3), "int8", "in.npy", per_row)
    assert read(npy(GRID * 1.0), (2, 3), "int8", "in.npy", per_row, real=True).tolist() == [
        [0, 2, 4],
        [13, 17, 21],
    ]


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.bin").open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(InputError, match="over the limit of 2 GiB"):
        read_tensor(tmp_path / "huge.bin", TensorInfo("x", np.dtype("uint8"), (None,)))


def test_a_failed_write_changes_no_file(tmp_path):
    (tmp_path / "a.txt").write_text("old")
    words = string_array([b"a"], (1,))
    with pytest.raises(Error, match=r"b\.bin cannot hold strings"):
        write_tensors(
            {tmp_path / "a.txt": [(TensorInfo("a"), GRID)], tmp_path / "b.bin": [(TensorInfo("b"), words)]}
        )
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "old"}


def test_a_link_a_mode_and_a_pipe_stay_what_they_are(tmp_path):
    (tmp_path / "private.txt").touch(0o600)
    (tmp_path / "link.txt").symlink_to("private.txt")
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write_tensors({tmp_path / name: [(TensorInfo("y"), GRID)] for name in ("link.txt", "pipe")})
        assert pipe.read() == (tmp_path / "private.txt").read_bytes() == b"y, Signed64 : 0 1 2 3 4 5 "
    assert (tmp_path / "private.txt").stat().st_mode & 0o777 == 0o600
