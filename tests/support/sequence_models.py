"""ONNX models that pass their state in and out, their configs, and a loop that carries the state itself."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tests.support.engines import onnxruntime_session
from tests.support.models import floats
from tests.support.triton import add_model, listed


def state(name, dims, initial=None, data="zero_data: true", kind="FP32", output=None):
    """Its output is `NAME_next`, unless one is given."""
    start = "" if initial is None else f"initial_state {{ data_type: TYPE_{kind} dims: {initial} {data} }}"
    names = f'input_name: "{name}" output_name: "{output or name + "_next"}"'
    return f"state {{ {names} data_type: TYPE_{kind} dims: {dims} {start} }}\n"


def control(name, kind, values):
    return f'control_input {{ name: "{name}" control {{ kind: CONTROL_SEQUENCE_{kind} {values} }} }}\n'


def sequences(*fields):
    return f"sequence_batching {{ {''.join(fields)} }}\n"


@dataclass
class Case:
    text: str
    config: str
    initial: dict
    """By input. What follows each is the output `NAME_next`, unless `following` names another."""
    inputs: Callable[[int], dict] = lambda step: {"x": floats(1, 4) + step}
    following: dict = field(default_factory=dict)
    constants: dict = field(default_factory=dict)
    data_file: bytes | None = None

    def add_to(self, repository, name, settings=""):
        add_model(repository, name, self.text, self.config, files={"dinfer.yaml": settings}, **self.constants)
        if self.data_file is not None:
            (repository / name / "initial_state").mkdir()
            (repository / name / "initial_state" / "first").write_bytes(self.data_file)
        return repository / name / "1" / "model.onnx"

    def loop(self, path):
        """A function that runs the next step of one sequence on onnxruntime."""
        session, held = onnxruntime_session(path), dict(self.initial)
        names = [output.name for output in session.get_outputs()]

        def step(inputs):
            feeds = {name: _map(bytes.decode, value) for name, value in inputs.items()}
            results = dict(zip(names, session.run(None, feeds | held), strict=True))
            held.update({name: results[self.following.get(name, f"{name}_next")] for name in held})
            return {name: _map(str.encode, value) for name, value in results.items()}

        return step


def _map(convert, array):
    return np.vectorize(convert, [object])(array) if array.dtype == object else array


def decoder(blocks):
    """Each block attends to a cache of keys and one of values. All use the length of the first."""
    pasts = [f"{kind}{block}" for block in range(blocks) for kind in "kv"]
    layers = "".join(
        f"""a{i} = MatMul(h{i}, wk{i}) b{i} = MatMul(h{i}, wv{i})
        k{i}_next = Concat<axis = 1>(k{i}, a{i}) v{i}_next = Concat<axis = 1>(v{i}, b{i})
        t{i} = Transpose<perm = [0, 2, 1]>(k{i}_next) s{i} = MatMul(h{i}, t{i}) p{i} = Softmax(s{i})
        c{i} = MatMul(p{i}, v{i}_next) d{i} = Add(c{i}, position) h{i + 1} = Tanh(d{i}) """
        for i in range(blocks)
    )
    generator = np.random.default_rng(0)
    return Case(
        f"""(float[b, n, 4] h0, {", ".join(f"float[b, past, 4] {name}" for name in pasts)})
        => (float[b, n, 4] h{blocks}, {", ".join(f"float[b, total, 4] {name}_next" for name in pasts)}) {{
        length = Shape<start = 1, end = 2>(k0) count = Cast<to = 1>(length) position = Sin(count)
        {layers} }}""",
        "max_batch_size: 2"
        + listed("input", "h0", [-1, 4])
        + listed("output", f"h{blocks}", [-1, 4])
        + sequences(*(state(name, [-1, 4], [0, 4]) for name in pasts)),
        dict.fromkeys(pasts, np.zeros((1, 0, 4), np.float32)),
        lambda step: {"h0": floats(1, 1 if step else 3, 4) + step / 8},
        constants={f"w{name}": generator.normal(size=(4, 4)).astype(np.float32) for name in pasts},
    )


ZEROS, RAMP = np.zeros((1, 4), np.float32), np.float32([[1, 2, 3, 4]])
ROW = listed("input", "x", [1, 4]) + listed("output", "y", [1, 4])
BATCH = "max_batch_size: 8" + listed("input", "x", [4]) + listed("output", "y", [4])
FROM_FILE = 'data_file: "first"'
SUM = """(float[n, 4] x, float[n, 4] h) => (float[n, 4] y, float[n, 4] h_next) {
    a = Tanh(x) h_next = Add(a, h) b = Sin(h_next) y = Add(b, x) }"""


def _fixed(layers, more_inputs="", more_outputs="float[1, 4] h_next"):
    return f"(float[1, 4] x, float[1, 4] h {more_inputs}) => (float[1, 4] y, {more_outputs}) {{ {layers} }}"


CASES = {
    "zero data": Case(SUM, ROW + sequences(state("h", [1, 4], [1, 4])), {"h": ZEROS}),
    "no initial state": Case(SUM, BATCH + sequences(state("h", [4])), {"h": ZEROS}),
    "data file": Case(
        SUM,
        BATCH + sequences(state("h", [4], [4], FROM_FILE)),
        {"h": RAMP},
        data_file=RAMP.tobytes() + b"more",
    ),
    "initializer": Case(SUM, BATCH + sequences(state("h", [4])), {"h": RAMP}, constants={"h": RAMP}),
    "nothing listed": Case(SUM, sequences(state("h", [-1, 4])), {"h": ZEROS}),
    "also an output": Case(
        SUM, BATCH + listed("output", "h_next", [4]) + sequences(state("h", [4])), {"h": ZEROS}
    ),
    "growing from one": Case(
        """(float[1, 4] x, float[m, 4] h) => (float[?, 4] y, float[?, 4] h_next) {
        a = Tanh(x) h_next = Concat<axis = 0>(h, a) y = Add(h_next, x) }""",
        listed("input", "x", [1, 4]) + listed("output", "y", [-1, 4]) + sequences(state("h", [-1, 4])),
        {"h": ZEROS},
    ),
    "cache": decoder(3),
    "grouped query attention": Case(
        """(float[b, n, 16] x, int32[b] last, int32 total,
        float[b, 1, past, size] k, float[b, 1, past, size] v)
        => (float[b, n, 16] y, float[b, 1, all, size] k_next, float[b, 1, all, size] v_next) {
        q = Tanh(x) a = Sin(x) c = Cos(x)
        o, k_next, v_next = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
            q, a, c, k, v, last, total)
        d = Add(o, x) y = Tanh(d) }""",
        sequences(*(state(name, [1, 1, -1, 16], [1, 1, 0, 16]) for name in "kv")),
        dict.fromkeys("kv", np.zeros((1, 1, 0, 16), np.float32)),
        lambda step: {
            "x": floats(1, 1, 16) + step,
            "last": np.int32([step]),
            "total": np.array(step + 1, np.int32),
        },
    ),
    "float16": Case(
        """(float16[1, 4] x, float16[1, 4] h) => (float16[1, 4] y, float16[1, 4] h_next) {
        a = Mul(x, big) h_next = Max(h, x) b = Mul(a, h_next) c = Mul(h, big) d = Add(b, c)
        y = Div(d, big) }""",
        sequences(state("h", [1, 4], kind="FP16")),
        {"h": ZEROS.astype(np.float16)},
        lambda step: {"x": RAMP.astype(np.float16) + step},
        constants={"big": np.float16(16384)},
    ),
    "scalar": Case(
        """(float[1, 4] x, int64 h) => (float[1, 4] y, int64 h_next) {
        h_next = Add(h, one) a = Cast<to = 1>(h) b = Tanh(x) y = Add(a, b) }""",
        ROW + sequences(state("h", [1], [1], FROM_FILE, "INT64")),
        {"h": np.array(7)},
        constants={"one": np.array(1)},
        data_file=np.int64(7).tobytes(),
    ),
    "strings": Case(
        """(string[1] x, string[m] h) => (string[?] y, string[?] h_next) {
        a = StringConcat(x, x) h_next = Concat<axis = 0>(h, a) y = StringConcat(h_next, x) }""",
        listed("input", "x", [1], kind="STRING")
        + "".join(listed("output", name, [-1], kind="STRING") for name in ("y", "h_next"))
        + sequences(state("h", [-1], [2], FROM_FILE, "STRING")),
        {"h": np.array(["é", ""], object)},
        lambda step: {"x": np.array([f"ü{step}".encode()], object)},
        data_file=b"\2\0\0\0" + "é".encode() + b"\0\0\0\0",
    ),
    "empty strings": Case(
        "(string[1] x, string[1] h) => (string[1] y, string[1] h_next) "
        "{ a = StringConcat(x, x) h_next = StringConcat(h, a) y = StringConcat(h_next, x) }",
        sequences(state("h", [1], kind="STRING")),
        {"h": np.array([""], object)},
        lambda step: {"x": np.array([b"%d" % step], object)},
    ),
    "read after it is written": Case(
        _fixed("h_next = Tanh(x) a = Sin(h_next) b = Add(a, h) c = Cos(b) d = Add(c, x) y = Mul(d, h)"),
        ROW + sequences(state("h", [1, 4], [1, 4], FROM_FILE)),
        {"h": RAMP},
        data_file=RAMP.tobytes(),
    ),
    "swapped": Case(
        _fixed(
            "h_next = Identity(g) g_next = Add(h, x) a = Tanh(x) b = Sin(a) y = Add(b, g)",
            ", float[1, 4] g",
            "float[1, 4] h_next, float[1, 4] g_next",
        ),
        ROW + sequences(state("h", [1, 4]), state("g", [1, 4])),
        {"h": ZEROS, "g": ZEROS},
    ),
    "one output for two": Case(
        _fixed("a = Add(x, h) h_next = Tanh(a) b = Sin(h_next) y = Add(b, g)", ", float[1, 4] g"),
        ROW + sequences(state("h", [1, 4]), state("g", [1, 4], output="h_next")),
        {"h": ZEROS, "g": ZEROS},
        following={"g": "h_next"},
    ),
    "the last input": Case(
        _fixed("a = Tanh(x) b = Sin(a) y = Add(b, h)", "", "float[1, 4] x"),
        ROW + sequences(state("h", [1, 4], output="x")),
        {"h": ZEROS},
        following={"h": "x"},
    ),
    "never changed": Case(
        _fixed("a = Tanh(x) b = Sin(a) y = Add(b, h)", "", "float[1, 4] h"),
        ROW + sequences(state("h", [1, 4], [1, 4], FROM_FILE, output="h")),
        {"h": RAMP},
        following={"h": "h"},
        data_file=RAMP.tobytes(),
    ),
    "constant after the first step": Case(
        _fixed("h_next = Neg(w) a = Tanh(x) b = Add(a, h) y = Add(b, h_next)"),
        ROW + sequences(state("h", [1, 4])),
        {"h": ZEROS},
        constants={"w": RAMP},
    ),
    "never read": Case(
        _fixed("a = Tanh(x) h_next = Sin(a) y = Add(h_next, x)"),
        ROW + sequences(state("h", [1, 4])),
        {"h": ZEROS},
    ),
    "read in a body": Case(
        _fixed(
            """a = Tanh(x) s = ReduceSum<keepdims = 0>(h) is_low = Less(s, limit)
            h_next = If(is_low) <then_branch = t () => (float[1, 4] p) { p = Add(h, a) },
                                 else_branch = e () => (float[1, 4] q) { q = Neg(h) }>
            b = Sin(h_next) y = Add(b, x)"""
        ),
        ROW + sequences(state("h", [1, 4])),
        {"h": ZEROS},
        constants={"limit": np.float32(3)},
    ),
}

# Each value of `y` tells which controls the step had, and the sum starts again by START.
CONTROLLED = Case(
    """(float[n, 4] x, float[n, 4] h, bool[n, 1] start, float[n, 1] end, int32[n, 1] ready, uint64[n, 1] id)
    => (float[n, 4] y, float[n, 4] h_next, float[n, 4] seen) {
    a = Add(x, h) h_next = Where(start, x, a) y = Sin(h_next)
    s = Cast<to = 1>(start) r = Cast<to = 1>(ready) i = Cast<to = 1>(id)
    seen = Concat<axis = 1>(s, end, r, i) }""",
    BATCH
    + listed("output", "seen", [4])
    + sequences(
        state("h", [4]),
        control("start", "START", "bool_false_true: [false, true]"),
        control("end", "END", "fp32_false_true: [-0.5, 2.5f]"),
        control("ready", "READY", "int32_false_true: [0, -3]"),
        control("id", "CORRID", "data_type: TYPE_UINT64"),
    ),
    {"h": ZEROS},
)
