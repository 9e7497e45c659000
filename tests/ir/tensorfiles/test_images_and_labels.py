import io

import numpy as np
import pytest
from PIL import Image

from dinfer.errors import InputError, UsageError
from dinfer.ir.graph import Quantization
from dinfer.ir.tensorfiles import Normalization
from dinfer.ir.tensorfiles.labels import best_classes, read_labels

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)
GREY = np.asarray(Image.fromarray(PIXELS).convert("L"))


def png(pixels=PIXELS, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 5, 6, 3), PIXELS[None]),
        (("n", 3, 5, 6), PIXELS.transpose(2, 0, 1)[None]),
        ((1, 3, "h", "w"), PIXELS.transpose(2, 0, 1)[None]),
        ((5, 6, 3), PIXELS),
        ((1, 1, 5, 6), GREY[None, None]),
        (("n", 5, 6), GREY[None]),
        ((5, 6), GREY),
        ((1, 2, 7, 3), np.asarray(Image.fromarray(PIXELS).resize((7, 2), Image.Resampling.BILINEAR))[None]),
    ],
)
def test_an_image_takes_the_layout_and_size_of_the_input(read, shape, expected):
    np.testing.assert_array_equal(read(png(), shape, "uint8", "in.png"), expected, strict=True)


@pytest.mark.parametrize("shape", [(1, 30), (2, 5, 6, 3), (1, 5, 6, 7), ("n", "c", "h", "w"), None])
def test_an_input_that_is_no_image_is_refused(read, shape):
    with pytest.raises(InputError, match="does not have the shape of one"):
        read(png(), shape, name="in.png")


def test_normalization_is_by_channel_and_quantizes(read):
    normalization = Normalization((1 / 255,), (0.1, 0.2, 0.3), (0.5,))
    expected = (PIXELS / 255 - [0.1, 0.2, 0.3]) / 0.5
    got = read(png(), (3, 5, 6), name="in.png", normalization=normalization)
    np.testing.assert_allclose(got, expected.transpose(2, 0, 1), atol=1e-6)
    got = read(png(), (5, 6, 3), "int8", "in.png", Quantization((0.02,), (-3,)), normalization=normalization)
    np.testing.assert_allclose((got + 3) * 0.02, expected, atol=0.0101)
    with pytest.raises(UsageError, match=r"--mean has 3 numbers; expected one, or one a channel \(1\)"):
        read(png(), (5, 6), name="in.png", normalization=normalization)


def test_int8_pixels_are_shifted(read):
    np.testing.assert_array_equal(read(png(), (5, 6, 3), "int8", "in.png"), PIXELS.astype(int) - 128)


def test_sixteen_bits_and_a_turned_photo(read):
    np.testing.assert_array_equal(read(png(GREY.astype(np.uint16) * 257), (5, 6), name="in.png"), GREY)
    exif = Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(read(png(exif=exif), (6, 5, 3), name="in.png"), np.rot90(PIXELS, -1))


@pytest.mark.parametrize(
    ("text", "classes", "expected"),
    [
        ("\ufeffcat\r\n\r\nsea lion\r\n\r\n", 3, ["cat", "", "sea lion"]),
        ("0 cat\n2: sea lion\n", 3, ["cat", None, "sea lion"]),
        ("background\ncat\ndog\n", 2, ["cat", "dog"]),
        ("7\n8\n", 2, ["7", "8"]),
        ("cat\ndog\n", 3, None),
    ],
)
def test_labels(tmp_path, text, classes, expected):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    names = read_labels(tmp_path / "labels.txt").for_classes(classes)
    assert (names and [names.get(index) for index in range(classes)]) == expected


def test_the_best_classes_are_never_nan_and_ties_keep_their_order():
    assert best_classes(np.array([[1, np.nan, 3, 3]]), 3).tolist() == [[2, 3, 0]]
    assert best_classes(np.array([0, 255, 1], np.uint8), 2).tolist() == [[1, 2]]
