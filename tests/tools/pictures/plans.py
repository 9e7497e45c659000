"""Plans to draw."""

import onnx
from onnx import TensorProto, helper

import dinfer

ODD_NAMES = [
    "</script><script>window.attacked=1</script>",
    "<img src=x onerror=window.attacked=1>",
    "<!--<script>",
    "a \"quote\", 'another' & &amp; {b|c} -> d",
    "back\\slash \\N \\G\\",
    "bell\x07 line\n escape\x1b[31m reversed\u202e",
    "__proto__",
    "日本語 é",
]


def chain_file(folder, ops, names=None):
    """One layer after another. Each tensor has the name of its layer."""
    names = names or [f"block{index // 10}/{op.lower()}{index}" for index, op in enumerate(ops)]
    nodes = [
        helper.make_node(op, [source], [name], name)
        for op, source, name in zip(ops, ["x", *names], names, strict=False)
    ]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 256])] for name in ("x", names[-1])]
    graph = helper.make_graph(nodes, "chain", *ends)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), folder / "chain.onnx")
    return folder / "chain.onnx"


def split_plan(path):
    """`mock` takes Sin and Cos."""
    with dinfer.load(
        path, backends="mock,reference", keep_slivers=True, options={"mock.ops": "Sin,Cos"}
    ) as model:
        return model.plan


def odd_plan(folder):
    return split_plan(chain_file(folder, ["Sin", "Tanh"] * (len(ODD_NAMES) // 2), ODD_NAMES))
