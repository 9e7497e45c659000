import io
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from dinfer.errors import InputError
from dinfer.ir.graph import Quantization
from dinfer.ir.tensorfiles import text, values

VALUES = np.array([[1.5, -2, 3000], [0.25, 5, 6]], np.float32)
CLEAN = "1.5,-2,3000\n0.25,5,6\n"


def saved(array, **options):
    np.savetxt(file := io.StringIO(), array, **options)
    return file.getvalue()


@pytest.mark.parametrize("shape", [(2, 3), ("n", 3)])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "1.5 -2:3000\t0.25,5\n6",
        *(f"\ufeff{CLEAN}".encode(each) for each in ("utf-8", "utf-16-le", "utf-16-be")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", ",\n", ",,,\n", "\n\n", "\n,,\n", " \n")),
        *(CLEAN.replace(",", separator) for separator in (";", "\t", ", ", " ; ", "   ")),
        '"1.5","-2","3000"\n"0.25","5","6"\n',
        "+1.5 -2. 3E+3 .25 5e0 006",
        "a,b,c\n" + CLEAN,
        "\n\npixel 0,pixel 1,pixel 2\n" + CLEAN,
        "größe;b;c\n" + CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "# from run 7, of 9\n1.5,-2,3000 # first\n#second\n0.25,5,6",
        "conv/out:0, Float32 : 1.5 -2 3000 0.25 5 6 ",
        "a, #2 [b], Float32 : 1.5 -2 3000 0.25 5 6 ",
        "conv/out:0: 1.5 -2 3000 0.25 5 6 \n",
        "{1.5, -2, 3000,\n 0.25, 5, 6};",
        str(VALUES),
        repr(VALUES),
        str(VALUES.tolist()),
        str(list(VALUES.flat)),
        saved(VALUES),
        saved(VALUES, delimiter=",", header="a,b,c", footer="end"),
    ],
)
def test_text_as_people_save_it(read, content, shape):
    np.testing.assert_array_equal(read(content, shape), VALUES, strict=True)


@pytest.mark.parametrize(
    ("content", "dtype", "expected"),
    [
        ("nan NaN inf -Infinity", "float32", [np.nan, np.nan, np.inf, -np.inf]),
        ("nan\n1\n2\n3", "float16", [np.nan, 1, 2, 3]),
        ("true FALSE True 0", "bool", [1, 0, 1, 0]),
        ("1 11 111 0", "bool", [1, 1, 1, 0]),
        ("1.0 1e2 -1.28e+02 true", "int8", [1, 100, -128, 1]),
        ("1,2\n3,4", "float32", [1, 2, 3, 4]),
        ("1,2 3,4", "int32", [1, 2, 3, 4]),
        ("9007199254740993 -9223372036854775808 1e18 0", "int64", [2**53 + 1, -(2**63), 10**18, 0]),
        ("18446744073709551615 0 1 2", "uint64", [2**64 - 1, 0, 1, 2]),
    ],
)
def test_spellings(read, content, dtype, expected):
    np.testing.assert_array_equal(read(content, (4,), dtype), np.array(expected, dtype), strict=True)


@pytest.mark.parametrize(
    ("content", "dtype", "shape", "expected"),
    [
        ("1 2\n3 x4", "float32", (4,), "in.txt, line 2: 'x4' is not a number"),
        ("oops 1 2 3 4", "float32", (4,), "line 1: 'oops' is not a number"),
        ("1O\n1\n2", "float32", ("n",), "line 1: '1O' is not a number"),
        ("NA\n1\n2", "float32", ("n",), "line 1: 'NA' is not a number"),
        ("1\n#N/A\n2", "float32", ("n",), "line 2: '#N/A' is not a number"),
        ("1_0 2", "float32", (2,), "'1_0' is not a number"),
        ("(1.5) 2", "float32", (2,), "'(1.5)' is not a number"),
        ("\u22121 2", "float32", (2,), "is not a number in plain ASCII"),
        ("Title\na,b\n1,2", "float32", (2,), "line 2: 'a' is not a number. One header line is allowed"),
        ("1\n\n1.9", "int32", (2,), "line 3: '1.9' is not a whole number, as int32 needs"),
        ("nan 1", "int32", (2,), "'nan' is not a whole number"),
        ("255 256", "uint8", (2,), "'256' is outside the range of uint8, 0 to 255"),
        ("9223372036854775808", "int64", (1,), "range of int64"),
        ("0.5", "bool", (1,), "'0.5' is not a whole number"),
        ("1e39", "float32", (1,), "'1e39' is too large for float32"),
        ("1e999", "float64", (1,), "'1e999' is too large for float64"),
        (
            "1 2\n3",
            "float32",
            (2, 2),
            "in.txt has 3 values, but 'x' [2, 2] takes 4. The last one is on line 2",
        ),
        (
            "1 2\n3 4\n5\n6",
            "int8",
            (4,),
            "6 values, but 'x' [4] takes 4. The first one too many is on line 3",
        ),
        ("", "float32", (2,), "has 0 values, but 'x' [2] takes 2"),
        ("", "float32", ("n",), "has no values"),
        ("1 2 3 4", "float32", ("n", 3), "has 4 values, but 'x' [n, 3] takes a multiple of 3"),
        ("1 2 3 4", "float32", ("n", "m"), "in several ways; give its shape with -s"),
        ("1;2\n1,5;2", "float32", (5,), "line 2: '1,5' is ambiguous"),
        ("1,5\t2,5", "float32", (4,), "line 1: '1,5' is ambiguous"),
        ("1,5\n2,5\n", "float32", ("n",), "line 1: '1,5' is ambiguous"),
        ("1,5\n2,5\n", "float32", (2,), "If '1,5' has a decimal comma, write a point"),
        ('"1,234",5', "int32", (3,), "'1,234' is ambiguous"),
        ("1,2,3\n4,,6", "float32", (5,), "line 2: a value is missing"),
        ("1,2,3\n,5,6", "float32", (5,), "line 2: a value is missing"),
        ("1,2,3\n4,5,\n", "int32", ("n",), "line 2: a cell is empty: the row has 2 values in 3 columns"),
        ("1\t2\t3\n4\t\t6\n", "int32", ("n",), "line 2: a cell is empty"),
        ("a,b,c\n1,2,\n4,5,\n", "int32", ("n",), "line 2: a cell is empty"),
        (
            "1 2\n3 4\n5 6",
            "int32",
            ("n", 3),
            "has rows of 2 values, but 'x' [n, 3] takes them in groups of 3",
        ),
        ("[[1 2]\n [3 4]\n [5 6]]", "int32", ("n", 3), "has brackets for [3, 2]; expected 'x' [n, 3]"),
        (str(np.zeros((3, 2, 2))), "float32", (1, 2, 2, 3), "has brackets for [3, 2, 2]"),
        ("[[1 2 3]\n [4]]", "int32", (2, 2), "line 2: these brackets hold 1 value, where the first hold 3"),
        ("[[1 2]\n [3 4]", "int32", ("n", 2), "brackets that do not pair up"),
        ("0,1\n1.5,2.5\n", "float32", ("n", 2), "line 1: 0, 1, ... may be a header"),
        (",a,b\n0,1.5,2.5\n", "float32", ("n",), "line 1: the first column has no name"),
        (str(np.arange(2000)), "int32", ("n",), "'...' stands for values that were not printed"),
        (b"\x00\x00\x80?\x00\x00\x00@", "float32", (2,), "or name raw values .bin"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_an_error(read, content, dtype, shape, expected):
    with pytest.raises(InputError) as raised:
        read(content, shape, dtype)
    assert expected in str(raised.value)


@pytest.mark.parametrize(("shape", "expected"), [(("n", "m"), (2, 4)), ((1, 8),) * 2, ((2, 2, 2),) * 2])
def test_brackets_give_free_sizes_and_their_axes_may_be_joined_or_split(read, shape, expected):
    assert read(str(np.zeros((2, 4))), shape).shape == expected


def test_a_header_is_not_dropped_silently(read, caplog):
    read("\na,b,c\n" + CLEAN, (2, 3))
    assert "line 2 is taken as a header" in caplog.text


def test_real_values_are_quantized_only_when_asked(read, caplog):
    halves = Quantization((0.5,), (10,))
    with pytest.raises(InputError, match="'x' is quantized: if the file holds real values, add -q"):
        read("0.25 1", (2,), "uint8", quantization=halves)
    got = read("0.25 -0.25 1 1000 -1000", (5,), "uint8", quantization=halves, real=True)
    assert got.tolist() == [11, 9, 12, 255, 0]
    assert "2 values beyond the range of 'x' saturated" in caplog.text


def test_strings_are_lines(read):
    assert read("one, two\r\n\r\n# three\r\n", ("n",), object).tolist() == [b"one, two", b"", b"# three"]


@st.composite
def styled(draw):
    """A table, and its rows of words with a way to save them."""
    dtype = np.dtype(draw(st.sampled_from(["float16", "float32", "float64", "int8", "uint16", "int64"])))
    table = draw(arrays.arrays(dtype, arrays.array_shapes(min_dims=2, max_dims=2)))
    formats = ["{!r}", "{:.17e}", "{:+.20E}"] if dtype.kind == "f" else ["{}", "{:+}", "{}.0"]
    spell = draw(st.sampled_from(formats)).format
    separator = draw(st.sampled_from([" ", "\t", ",", ", ", ";", ":"]))
    row = draw(st.sampled_from(["{}", "[{}]", "  {} ", "{}" + separator, "{} # note, 1"]))
    above = draw(st.sampled_from([[], [""], ["# 1 2 3", ""], ["first,second"]]))
    end = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))

    def save(rows):
        return end.join(above + [row.format(separator.join(words)) for words in rows]).encode(encoding)

    return table, [list(map(spell, each)) for each in table.tolist()], save, len(above)


@pytest.fixture(scope="module", autouse=True)
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_CHUNK_BYTES", 7)
        yield


@given(styled())
def test_any_style_gives_the_same_tensor(read, case):
    table, rows, save, _ = case
    np.testing.assert_array_equal(read(save(rows), table.shape, table.dtype), table, strict=True)


@given(styled(), st.sampled_from(["1.2.3", "4x", "--1", "1e", "0x1F", "5%"]), st.data())
def test_a_bad_token_is_named_with_its_line(read, case, token, data):
    table, rows, save, above = case
    row, column = (data.draw(st.integers(0, size - 1)) for size in table.shape)
    rows[row][column] = token
    with pytest.raises(InputError) as raised:
        read(save(rows), table.shape, table.dtype)
    assert f"line {above + row + 1}: {token!r} is not a number" in str(raised.value)


@given(styled(), st.booleans())
def test_one_value_too_few_or_too_many_gives_both_counts(read, case, more):
    table, rows, save, _ = case
    rows[-1] = [*rows[-1], "1"] if more else rows[-1][:-1]
    with pytest.raises(
        InputError, match=f"has {table.size + (1 if more else -1)} value.* takes {table.size}"
    ):
        read(save(rows), table.shape, table.dtype)


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_the_fast_way_takes_only_what_the_careful_way_does(dtype):
    taken = 0
    for letters in itertools.product("15.e+- ", repeat=4):
        line = "".join(letters).encode()
        if (fast := values.parse_plain(line, np.dtype(dtype))) is not None:
            taken += 1
            assert fast.tobytes() == values.parse(line.split(), np.dtype(dtype)).tobytes(), line
    assert taken > 100


@settings(max_examples=300)
@given(
    st.one_of(st.binary(max_size=30), st.text('0123456789.,;:e-+ \t\n[]()#"anif', max_size=30)),
    st.sampled_from(["float32", "int64", "bool", "object"]),
    st.sampled_from([(3,), ("n",), ("n", 2), (0, "n"), (), None]),
    st.sampled_from(["in.txt", "in.json"]),
)
def test_any_content_is_read_or_refused(read, content, dtype, shape, name):
    try:
        assert read(content, shape, dtype, name).dtype == dtype
    except InputError as error:
        assert name in str(error)  # noqa: PT017
