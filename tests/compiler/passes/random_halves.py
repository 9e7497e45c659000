"""Random float16 graphs whose values leave float16's range and come back, by way of many kinds of layer."""

import random

import numpy as np
import onnx

from tests.compiler.passes.cases import int64, onnx_case
from tests.support.engines import own_engine

CONSTANTS = {
    "large": np.float16([[300, 500], [400, 700]]),
    "small": np.float16([[1e-4, 3e-4], [2e-4, 5e-4]]),
    "zero": np.float16(0),
    "ones": np.float16([1, 1]),
    "swap": int64(1, 0),
    "square": int64(2, 2),
    "first": int64(0),
    "last": int64(-1),
    "two": int64(2),
    "pads": int64(0, 0, 0, 0),
}
# Each keeps the shape, and keeps positive values positive, so that nothing cancels.
ARITHMETIC = ("$ = Abs(@)", "$ = Add(@, &)", "$ = Pad(@, pads)", "$n = Neg(@) $ = Neg($n)")
OTHERS = (
    "$ = Identity(@)",
    "$ = Transpose(@)",
    "$ = Reshape(@, square)",
    "$ = Gather(@, swap)",
    "$ = Max(@, &)",
    "$ = Clip(@, zero)",
    "$ = Expand(@, square)",
    "$ = Cast<to = 10>(@)",
    "$u = Unsqueeze(@, first) $ = Squeeze($u, first)",
    "$c = Concat<axis = 0>(@, &) $a = Abs($c) $ = Slice($a, first, two)",
    "$s = Shape(@) $ = Reshape(@, $s)",
    "$w = Cast<to = 1>(@) $ = Cast<to = 10>($w)",
    "$w = Cast<to = 1>(@) $a = Abs($w) $ = Cast<to = 10>($a)",
    "$t = Transpose(@) $r = Transpose(&) $ = Add($t, $r)",
    "$m = ReduceMean(@, last) $ = Add(@, $m)",
    "$k = Mul(large, large) $d = Div(@, $k) $ = Mul($d, $k)",
    "$k = Mul(small, small) $d = Mul(@, $k) $ = Div($d, $k)",
)
STARTS = ("$ = Mul(x, x)", "$ = MatMul(x, x)", "$ = Mul(large, large)", "$ = Cast<to = 10>(single)")


def random_halves(folder, seed):
    """The file, and its inputs."""
    pick, layers, names, read = random.Random(seed), [], [], set()

    def add(template, source=""):
        name = f"t{len(layers)}"
        other = pick.choice(names) if names else ""
        read.add(source)
        layers.append(template.replace("$", name).replace("@", source).replace("&", other))
        return name

    names.append(add(pick.choice(STARTS)))
    for _ in range(pick.randint(1, 5)):
        source = names[-1] if pick.random() < 0.8 else pick.choice(names)
        names.append(add(pick.choice(OTHERS if pick.random() < 0.6 else ARITHMETIC), source))
    root = add("$ = Sqrt(@)", names[-1])
    outputs = [f"float16[] {add('$ = Div(x, @)', root)}"]
    shown = {name for name in names if name not in read or pick.random() < 0.1}
    outputs += (f"float16[] {name}" for name in sorted(shown))
    if pick.random() < 0.2:
        outputs.append(f"float[] {add('$ = Cast<to = 1>(@)', pick.choice(names))}")
    given = "float16[N, 2] x, float[2, 2] single"
    x = CONSTANTS[pick.choice(("large", "small"))]
    inputs = {"x": x, "single": x.astype(np.float32) ** 2}
    return onnx_case(folder, given, " ".join(layers), ", ".join(outputs), **CONSTANTS), inputs


def in_float32(path, inputs):
    """The engine's answers if the model had float32 for float16, rounded only at the end."""
    model = onnx.load(path)
    halves = [output.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16 for output in model.graph.output]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT16:
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(CONSTANTS[tensor.name].astype(np.float32), tensor.name)
            )
    for node in model.graph.node:
        if node.op_type == "Cast":
            node.attribute[0].i = onnx.TensorProto.FLOAT
    onnx.save(model, twin := path.with_name("float32.onnx"))
    answers = own_engine(twin, {name: value.astype(np.float32) for name, value in inputs.items()})
    with np.errstate(over="ignore"):
        return [x.astype(np.float16) if half else x for x, half in zip(answers, halves, strict=True)]
