"""Whether onnxruntime's 8-bit kernels saturate on this processor. They do with AVX2, and not with VNNI."""

from functools import cache

import numpy as np
from onnx import numpy_helper, parser

from dinfer_workers.backends.onnxruntime.provider import Provider, onnxruntime

_CHANNELS = 64
# Its matrix products and its convolutions have kernels of their own.
_PROBE = f"""<ir_version: 10, opset_import: ["" : 21]>
probe (uint8[1, {_CHANNELS}, 8, 8] image, uint8[8, {_CHANNELS}] rows) =>
(uint8[] convolved, int32[] product) {{
    convolved = QLinearConv(image, one, zero, filters, one, signed_zero, scale, zero)
    product = MatMulInteger(rows, matrix)
}}"""


@cache
def kernels_saturate() -> bool:
    """Two neighbouring products of 255 and 127 overflow the 16 bits that AVX2 adds them in."""
    model, total = parser.parse_model(_PROBE), 255 * 127 * _CHANNELS
    constants = {
        "one": np.float32(1),
        "scale": np.float32(total / 200),
        "zero": np.uint8(0),
        "signed_zero": np.int8(0),
        "filters": np.full((_CHANNELS, _CHANNELS, 1, 1), 127, np.int8),
        "matrix": np.full((_CHANNELS, _CHANNELS), 127, np.int8),
    }
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    inputs = {
        "image": np.full((1, _CHANNELS, 8, 8), 255, np.uint8),
        "rows": np.full((8, _CHANNELS), 255, np.uint8),
    }
    convolved, product = Provider().open(model.SerializeToString(), options).run(None, inputs)
    return not ((convolved == 200).all() and (product == total).all())
