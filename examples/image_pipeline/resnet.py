"""Makes an ONNX file of ResNet-18 from timm's weights, so that the example needs no PyTorch."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser


def read_floats(safetensors: Path) -> dict[str, np.ndarray]:
    with safetensors.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = memoryview(file.read())
    return {
        name.replace(".", "_"): np.frombuffer(data[slice(*at["data_offsets"])], "<f4").reshape(at["shape"])
        for name, at in header.items()
        if at.get("dtype") == "F32"
    }


def convolution(x: str, conv: str, norm: str, size: int, stride: int = 1) -> str:
    """Its result is named as its normalization is."""
    statistics = ", ".join(f"{norm}_{each}" for each in ("weight", "bias", "running_mean", "running_var"))
    return f"""
        {conv} = Conv <pads = {[size // 2] * 4}, strides = {[stride] * 2}> ({x}, {conv}_weight)
        {norm} = BatchNormalization({conv}, {statistics})"""


def block(x: str, name: str, halves: bool) -> str:
    shortcut = f"{name}_downsample_1" if halves else x
    return f"""
        {convolution(x, f"{name}_downsample_0", shortcut, 1, 2) if halves else ""}
        {convolution(x, f"{name}_conv1", f"{name}_bn1", 3, 2 if halves else 1)}
        {name}_relu = Relu({name}_bn1)
        {convolution(f"{name}_relu", f"{name}_conv2", f"{name}_bn2", 3)}
        {name}_sum = Add({name}_bn2, {shortcut})
        {name} = Relu({name}_sum)"""


def resnet18(safetensors: Path) -> onnx.ModelProto:
    names = [f"layer{layer}_{place}" for layer in (1, 2, 3, 4) for place in (0, 1)]
    blocks = [
        block(x, name, halves=name in ("layer2_0", "layer3_0", "layer4_0"))
        for x, name in zip(["stem", *names[:-1]], names, strict=True)
    ]
    model = parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        resnet18 (float[batch, 3, 224, 224] pixels) => (float[batch, 1000] probabilities) {{
            {convolution("pixels", "conv1", "bn1", 7, 2)}
            relu = Relu(bn1)
            stem = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]> (relu)
            {"".join(blocks)}
            pooled = GlobalAveragePool({names[-1]})
            features = Flatten(pooled)
            logits = Gemm <transB = 1> (features, fc_weight, fc_bias)
            probabilities = Softmax(logits)
        }}""")
    model.graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in read_floats(safetensors).items())
    return model
