"""Random graphs that are rich in what the rewrites look for, and in what only resembles it."""

import random

import numpy as np

from tests.compiler.passes.cases import SAME, VALID, conv, int32, onnx_case, op, pool, tflite_case

UNARY = {"Abs": "ABS", "Neg": "NEG", "Relu": "RELU"}
BINARY = {"Add": "ADD", "Max": "MAXIMUM", "Min": "MINIMUM", "Mul": "MUL", "Sub": "SUB"}
INPUT = (2, 4, 1, 6)


class RandomGraph:
    """Every tensor has four axes. Each step adds a pattern, in which any tensor may get other readers."""

    def __init__(self, dialect, seed):
        self.is_onnx = dialect == "onnx"
        self.pick = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.opset = self.pick.choice((9, 13, 21))
        self.shapes, self.layers, self.constants = {"x": INPUT}, [], {}
        steps = (self.transposes, self.transposes, self.reshapes, self.elementwise, self.twins)
        steps += (
            self.clamp,
            self.broadcast,
            self.padded_window,
            self.padded_window,
            self.normalized_convolution,
        )
        latest = "x"
        for _ in range(self.pick.randint(3, 7)):
            source = latest if self.pick.random() < 0.8 else self.pick.choice(list(self.shapes))
            latest = self.pick.choice(steps)(source)
        self.outputs = sorted({latest, *self.pick.choices(list(self.shapes)[1:], k=2)})

    def write(self, folder):
        outputs = " ".join(self.outputs)
        if self.is_onnx:
            given = f"float{list(INPUT)} x"
            return onnx_case(folder, given, " ".join(self.layers), outputs, self.opset, **self.constants)
        return tflite_case(folder, {"x": INPUT}, self.layers, outputs, **self.constants)

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def weights(self, *shape):
        return self.constant(
            np.asarray(self.rng.uniform(0.25, 1, shape) * self.rng.choice([-1, 1], shape), np.float32)
        )

    def integers(self, values):
        return self.constant(np.array(values, np.int64 if self.is_onnx else np.int32))

    def add(self, shape, onnx_op, tflite_op, *operands, make=op):
        self.shapes[name := f"t{len(self.layers)}"] = tuple(shape)
        if self.is_onnx:
            self.layers.append(f"{name} = {onnx_op}({', '.join(operands)})")
        else:
            self.layers.append(make(f"{name} = {tflite_op} {' '.join(operands)}"))
        return name

    def binary(self, onnx_op, first, second, shape):
        return self.add(shape, onnx_op, BINARY[onnx_op], *self.pick.sample([first, second], 2))

    def transpose(self, x, order):
        operands = [x] if self.is_onnx else [x, self.integers(order)]
        return self.add(
            [self.shapes[x][a] for a in order], f"Transpose<perm = {order}>", "TRANSPOSE", *operands
        )

    def transposes(self, x):
        order = self.pick.sample(range(4), 4)
        y = self.transpose(x, order)
        for _ in range(self.pick.randint(0, 2)):
            y = self.elementwise(y)
        if self.pick.random() < 0.3:
            y = self.binary("Sub", y, self.transpose(self.elementwise(x), order), self.shapes[y])
        return self.transpose(
            y, self.pick.choice([np.argsort(order).tolist(), self.pick.sample(range(4), 4)])
        )

    def reshapes(self, x):
        for _ in range(self.pick.randint(1, 3)):
            shape = self.pick.sample(self.shapes[x], 4)
            target = [-1, *shape[1:]]
            if self.is_onnx and shape[1] == self.shapes[x][1]:
                target[1] = 0
            x = self.add(shape, "Reshape", "RESHAPE", x, self.integers(target))
        return x

    def elementwise(self, x):
        shape, kind = self.shapes[x], self.pick.random()
        if kind < 0.3:
            return self.add(shape, *self.pick.choice(list(UNARY.items())), x)
        if kind < 0.5:
            other = self.pick.choice([name for name, found in self.shapes.items() if found == shape])
            return self.binary(self.pick.choice(("Add", "Max", "Sub")), x, other, shape)
        sizes = [self.pick.choice((1, size)) for size in shape[self.pick.randint(0, 4) :]]
        return self.binary(self.pick.choice(list(BINARY)), x, self.weights(*sizes), shape)

    def twins(self, x):
        scales = (self.constant(np.float32(self.pick.choice((2, 2, 3)))) for _ in range(2))
        first, second = (self.add(self.shapes[x], "Mul", "MUL", x, scale) for scale in scales)
        return self.binary("Add", first, second, self.shapes[x])

    def clamp(self, x):
        limits = zip(("Max", "Min"), self.pick.choice([(0, 6), (-1, 1), (-2, 3), (1, -1)]), strict=True)
        for onnx_op, limit in self.pick.sample(list(limits), 2):
            x = self.binary(onnx_op, x, self.constant(np.float32(limit)), self.shapes[x])
        return x

    def broadcast(self, x):
        shape = [self.pick.choice((1, 3)) if size == 1 else size for size in self.shapes[x]]
        wide = self.add(shape, "Expand", "BROADCAST_TO", x, self.integers(shape))
        other = self.weights(*(self.pick.choice((1, size, size)) for size in shape))
        return self.binary("Add", wide, other, shape)

    def _spatial(self, x):
        """The batch, channels, height and width of a tensor, and the shape that has others."""
        shape = self.shapes[x]
        if self.is_onnx:
            return shape, lambda *sizes: sizes
        return (shape[0], shape[3], *shape[1:3]), lambda n, c, h, w: (n, h, w, c)

    def convolution(self, x, size=1, stride=1, same=False):
        (batch, channels, *sizes), arranged = self._spatial(x)
        sizes = [(n - (1 if same else size)) // stride + 1 for n in sizes]
        onnx_op = f"Conv<strides = {[stride] * 2}, pads = {[size // 2 * same] * 4}>"
        operands = x, self.weights(*arranged(3, channels, size, size)), self.weights(3)

        def make(text):
            return conv(text, SAME if same else VALID, stride)

        return self.add(arranged(batch, 3, *sizes), onnx_op, "CONV_2D", *operands, make=make)

    def padded_window(self, x):
        (batch, channels, *sizes), arranged = self._spatial(x)
        kind, stride = self.pick.choice(("conv",) * 5 + ("average", "max")), self.pick.choice((1, 1, 2))
        before, after = self.pick.choice([(1, 1), (1, 1), (1, 1), (0, 2)])
        same = self.pick.random() < 0.3
        value = self.pick.choice([-np.inf, -np.inf, 1.0] if kind == "max" else [0.0, 0.0, 0.0, 1.0])
        if kind == "max":  # every window must hold some data
            before, after = 1, 1
        sides = [arranged(0, 0, amount, amount) for amount in (before, after)]
        sizes = [n + before + after for n in sizes]
        if self.is_onnx and self.opset < 11:
            onnx_op, operands = f"Pad<pads = {[*sides[0], *sides[1]]}, value = {value}>", []
        else:
            pads = self.integers(sum(sides, ())) if self.is_onnx else self.constant(int32(*sides).T.copy())
            onnx_op, operands = "Pad", [pads, self.constant(np.float32(value))]
        padded = self.add(arranged(batch, channels, *sizes), onnx_op, "PADV2", x, *operands)
        if value == -np.inf:  # another reader would make its answers NaN
            del self.shapes[padded]
        if kind == "conv":
            return self.convolution(padded, 3, stride, same)
        options = f"<kernel_shape = [3, 3], strides = {[stride] * 2}, pads = {[int(same)] * 4}>"
        names = (
            ("MaxPool" + options, "MAX_POOL_2D")
            if kind == "max"
            else ("AveragePool" + options, "AVERAGE_POOL_2D")
        )
        shape = arranged(batch, channels, *((n - (1 if same else 3)) // stride + 1 for n in sizes))
        return self.add(shape, *names, padded, make=lambda text: pool(text, SAME if same else VALID, stride))

    def normalized_convolution(self, x):
        y = self.convolution(x)
        if self.is_onnx:
            variance = self.constant(self.rng.uniform(0.5, 2, 3).astype(np.float32))
            operands = [y, *(self.weights(3) for _ in range(3)), variance]
            return self.add(self.shapes[y], "BatchNormalization", "", *operands)
        scaled = self.binary("Mul", y, self.weights(3), self.shapes[y])
        return self.binary("Add", scaled, self.weights(3), self.shapes[y])
