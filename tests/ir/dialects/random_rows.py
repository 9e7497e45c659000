"""Random models that move the batch axis about and work along any axis, in either dialect."""

import math
from typing import NamedTuple

import numpy as np

from dinfer.ir.graph import TensorInfo
from tests.support.models import onnx_file, tflite_file, tflite_graph, tflite_layer

# Shapes are drawn for a batch of this size. It is prime, so a multiple of it is a multiple of the batch.
ROWS = 11
ROW_SHAPE = (2, 6)


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]


class Writer:
    def __init__(self):
        self.layers, self.constants = [], {}

    def constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value, self.INTEGER if np.asarray(value).dtype.kind == "i" else "f")
        return name

    def sizes(self, shape):
        """Computed from the input's shape, as exporters have it."""
        batch = self.gather(self.shape_of("x"), self.constant([0] * len(shape)), 0)
        multiples = [size // ROWS if size % ROWS == 0 else 0 for size in shape]
        rest = [0 if size % ROWS == 0 else size for size in shape]
        return self.binary("Add", self.binary("Mul", batch, self.constant(multiples)), self.constant(rest))

    def size(self, size):
        return self.gather(self.sizes([size]), self.constant(0), 0)


class Onnx(Writer):
    INTEGER = "int64"

    def add(self, op, *inputs, **attributes):
        options = ", ".join(f"{key} = {value}" for key, value in attributes.items())
        name = f"t{len(self.layers)}"
        self.layers.append(f"{name} = {op}{f'<{options}>' * bool(options)}({', '.join(inputs)})")
        return name

    def save(self, folder, result, free_length):
        signature = f"(float[n, 2, {'m' if free_length else 6}] x) => (float[?, ?] {result})"
        return onnx_file(folder, f"{signature} {{ {' '.join(self.layers)} }}", **self.constants)

    def shape_of(self, x):
        return self.add("Shape", x)

    def binary(self, op, a, b):
        return self.add(op, a, b)

    def to_float(self, x):
        return self.add("Cast", x, to=1)

    def range(self, end):
        return self.add("Range", self.constant(0), end, self.constant(1))

    def reshape(self, x, sizes):
        return self.add("Reshape", x, sizes)

    def transpose(self, x, order):
        return self.add("Transpose", x, perm=order)

    def maximum(self, x, axis):
        return self.add("ReduceMax", x, self.constant([axis]))

    def argmax(self, x, axis):
        return self.add("ArgMax", x, axis=axis, keepdims=0)

    def cumsum(self, x, axis):
        return self.add("CumSum", x, self.constant(axis))

    def gather(self, x, indices, axis):
        return self.add("Gather", x, indices, axis=axis)

    def concatenate(self, a, b, axis):
        return self.add("Concat", a, b, axis=axis)

    def tile(self, x, repeats):
        return self.add("Tile", x, repeats)

    def pad(self, x, before):
        return self.add("Pad", x, self.constant([*before, *[0] * len(before)]))

    def slice(self, x, starts, lengths):
        return self.add("Slice", x, starts, self.add("Add", starts, lengths))

    def product(self, a, b):
        return self.add("MatMul", a, b)


class Tflite(Writer):
    INTEGER = "int32"

    def __init__(self):
        super().__init__()
        self.types = {"x": np.dtype("f")}

    def add(self, op, *inputs, table=None, dtype=None, **options):
        name = f"t{len(self.layers)}"
        self.types[name] = np.dtype(dtype or self.types.get(inputs[0]) or self.constants[inputs[0]].dtype)
        self.layers.append(tflite_layer(op, " ".join(inputs), name, table and f"{table}Options", **options))
        return name

    def save(self, folder, result, free_length):
        tensors = {name: TensorInfo(name, dtype, ()) for name, dtype in self.types.items()}
        shape = (None, 2, None if free_length else 6)
        tensors["x"] = TensorInfo("x", np.dtype("f"), shape, details={"stored_shape": (1, *ROW_SHAPE)})
        return tflite_file(folder, tflite_graph("x", result, self.layers, tensors, **self.constants))

    def shape_of(self, x):
        return self.add("SHAPE", x, table="Shape", dtype="int32", out_type=2)

    def binary(self, op, a, b):
        return self.add(op.upper(), a, b, table=op)

    def to_float(self, x):
        return self.add("CAST", x, dtype="f")

    def range(self, end):
        return self.add("RANGE", self.constant(0), end, self.constant(1))

    def reshape(self, x, sizes):
        return self.add("RESHAPE", x, sizes)

    def transpose(self, x, order):
        return self.add("TRANSPOSE", x, self.constant(order))

    def maximum(self, x, axis):
        return self.add("REDUCE_MAX", x, self.constant([axis]), table="Reducer", keep_dims=True)

    def argmax(self, x, axis):
        return self.add("ARG_MAX", x, self.constant(axis), table="ArgMax", dtype="int32", output_type=2)

    def cumsum(self, x, axis):
        return self.add("CUMSUM", x, self.constant(axis), table="Cumsum")

    def gather(self, x, indices, axis):
        return self.add("GATHER", x, indices, table="Gather", axis=axis)

    def concatenate(self, a, b, axis):
        return self.add("CONCATENATION", a, b, table="Concatenation", axis=axis)

    def tile(self, x, repeats):
        return self.add("TILE", x, repeats)

    def pad(self, x, before):
        return self.add("PAD", x, self.constant([[count, 0] for count in before]))

    def slice(self, x, starts, lengths):
        return self.add("SLICE", x, starts, lengths)

    def product(self, a, b):
        return self.add("BATCH_MATMUL", a, b, table="BatchMatMul")


def _at(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def reshape(rng, w, x, _axis):
    shape, left = [1] * rng.randint(2, 4), math.prod(x.shape)
    for prime in (2, 3, 5, 7, ROWS):
        while left % prime == 0:
            shape[rng.randrange(len(shape))] *= prime
            left //= prime
    shape[0] *= left
    target = _at(shape, rng.randrange(len(shape)), -1) if rng.random() < 0.5 else shape
    return Tensor(w.reshape(x.name, w.sizes(target)), tuple(shape))


def merge(rng, w, x, axis):
    axis = min(axis, len(x.shape) - 2)
    shape = (1, *x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])[len(x.shape) > 2 :]
    return Tensor(w.reshape(x.name, w.sizes(shape)), shape)


def transpose(rng, w, x, _axis):
    order = rng.sample(range(len(x.shape)), len(x.shape))
    return Tensor(w.transpose(x.name, order), tuple(x.shape[axis] for axis in order))


def centre(_rng, w, x, axis):
    return x._replace(name=w.binary("Sub", x.name, w.maximum(x.name, axis)))


def accumulate(_rng, w, x, axis):
    return x._replace(name=w.cumsum(x.name, axis))


def divide_by_size(_rng, w, x, axis):
    return x._replace(name=w.binary("Div", x.name, w.to_float(w.size(x.shape[axis]))))


def add_positions(_rng, w, x, axis):
    shape = _at((1,) * len(x.shape), axis, x.shape[axis])
    positions = w.reshape(w.to_float(w.range(w.size(x.shape[axis]))), w.sizes(shape))
    return x._replace(name=w.binary("Add", x.name, positions))


def add_reshaped(rng, w, x, axis):
    other = w.reshape(transpose(rng, w, x, axis).name, w.sizes(x.shape))
    return x._replace(name=w.binary("Add", x.name, other))


def repeat(rng, w, x, axis):
    if rng.random() < 0.5:
        name = w.concatenate(x.name, w.binary("Mul", x.name, x.name), axis)
    else:
        name = w.tile(x.name, w.constant(_at((1,) * len(x.shape), axis, 2)))
    return Tensor(name, _at(x.shape, axis, 2 * x.shape[axis]))


def shift(_rng, w, x, axis):
    zeros = (0,) * len(x.shape)
    return x._replace(name=w.slice(w.pad(x.name, _at(zeros, axis, 1)), w.constant(zeros), w.sizes(x.shape)))


def multiply(rng, w, x, _axis):
    if rng.random() < 0.5 or x.shape[-1] % ROWS == 0:
        flipped = w.transpose(x.name, [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2])
        return x._replace(name=w.product(w.product(x.name, flipped), x.name))
    weights = [[rng.uniform(-1, 1) for _ in range(2)] for _ in range(x.shape[-1])]
    return Tensor(w.product(x.name, w.constant(weights)), (*x.shape[:-1], 2))


def pick(rng, w, x, _axis):
    """One element for each index of the first axis, from the flattened tensor, as torch's indexing does."""
    count, width = x.shape[0], math.prod(x.shape[1:])
    offsets = w.argmax(w.reshape(x.name, w.sizes([count, width])), 1)
    stride = w.size(rng.choice([width, width, 1, 0]))
    indices = w.binary("Add", w.binary("Mul", w.range(w.size(count)), stride), offsets)
    picked = w.gather(w.reshape(x.name, w.constant([-1])), indices, 0)
    return x._replace(
        name=w.binary("Add", x.name, w.reshape(picked, w.sizes([count, *[1] * len(x.shape[1:])])))
    )


STEPS = (
    *(reshape, merge, transpose) * 2,
    *(centre, accumulate, divide_by_size, add_positions, add_reshaped, repeat, shift, multiply, pick),
)


def random_model(rng, writer, folder):
    w, x = writer(), Tensor("x", (ROWS, *ROW_SHAPE))
    for _ in range(rng.randint(1, 5)):
        x = rng.choice(STEPS)(rng, w, x, rng.randrange(len(x.shape)))
    name = x.name
    if rng.random() < 0.8:
        name = w.transpose(name, sorted(range(len(x.shape)), key=lambda axis: x.shape[axis] % ROWS != 0))
    return w.save(folder, w.reshape(name, w.sizes([ROWS, -1])), free_length=rng.random() < 0.2)
