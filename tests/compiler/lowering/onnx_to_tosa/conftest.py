import zlib
from dataclasses import dataclass

import numpy as np
import pytest
from onnx import helper, numpy_helper, save

from dinfer.ir.dialects.files import read_model
from tests.support import tosa
from tests.support.engines import assert_close, own_engine


@dataclass
class OneNode:
    """Models of one node. An array is an input, a list or a NumPy scalar a constant, and None is left out."""

    folder: object
    rng: np.random.Generator

    def size(self, low, high, count=None):
        return self.rng.integers(low, high + 1, count).tolist()

    def pick(self, *choices):
        return choices[self.size(0, len(choices) - 1)]

    def shape(self, least_rank=0, most_rank=5):
        return self.size(1, 4, self.size(least_rank, most_rank))

    def data(self, shape, dtype="float32"):
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.rng.normal(0, 2, shape), dtype)
        low = 0 if dtype in ("bool", "uint8") else -100
        return np.asarray(self.rng.integers(low, {"bool": 2, "uint8": 256}.get(dtype, 100), shape), dtype)

    def broadcastable(self, shape):
        return [self.pick(size, 1) for size in shape[self.size(0, len(shape)) :]]

    def constant(self, value):
        return _Constant(np.asarray(value))

    def build(self, op, *operands, outputs=1, opset=21, **attributes):
        while operands[-1] is None:  # onnxruntime crashes on a LayerNormalization whose bias is named ""
            operands = operands[:-1]
        names = ["" if item is None else f"in{place}" for place, item in enumerate(operands)]
        given = {name: item for name, item in zip(names, operands, strict=True) if name}
        feeds = {name: item for name, item in given.items() if isinstance(item, np.ndarray)}
        results = [f"out{place}" for place in range(outputs)]
        graph = helper.make_graph(
            [helper.make_node(op, names, results, **attributes)],
            op,
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for name, x in feeds.items()
            ],
            list(map(helper.make_empty_tensor_value_info, results)),
            [
                numpy_helper.from_array(item.value if isinstance(item, _Constant) else np.asarray(item), name)
                for name, item in given.items()
                if name not in feeds
            ],
        )
        path = self.folder / "model.onnx"
        path.unlink(missing_ok=True)  # an earlier one may still be mapped
        save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]), path)
        return path, feeds

    def check(self, *arguments, share_of_peak=1e-5, **options):
        """Gives the operators that it was lowered to."""
        path, feeds = self.build(*arguments, **options)
        graph = read_model(path)
        assert_close(tosa.run(graph, feeds), list(map(np.asarray, own_engine(path, feeds))), share_of_peak)
        return [op_type for op_type, _ in tosa.operators(graph)]

    def refusal(self, *arguments, **options):
        return tosa.refusal(read_model(self.build(*arguments, **options)[0]))


@dataclass
class _Constant:
    value: np.ndarray


@pytest.fixture
def node(request, tmp_path):
    return OneNode(tmp_path, np.random.default_rng(zlib.crc32(request.node.name.encode())))
