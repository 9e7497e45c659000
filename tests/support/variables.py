"""TFLite files whose signatures have a variable in common."""

from dataclasses import replace

import flatbuffers
import numpy as np

from dinfer.ir.dialects.tflite import writer
from dinfer.ir.dialects.tflite.tables import schema
from dinfer.ir.graph import TensorInfo
from tests.support.models import tflite_graph, tflite_layer

HANDLE = TensorInfo("v", None, (), details={"type": schema.TensorType.RESOURCE})
OPEN = tflite_layer("VAR_HANDLE", "", "v", "VarHandleOptions", container=b"", shared_name=b"total")
FORMS = ["plain", "computed_start", "no_start", "in_a_branch", "growing"]


def graph_of(inputs, outputs, layers, shapes=None, **constants):
    names = {name for layer in layers for name in layer.reads + layer.writes} | {*inputs.split()}
    tensors = dict.fromkeys(sorted(names - constants.keys()), (2,)) | (shapes or {})
    return tflite_graph(
        inputs, outputs, layers, tensors | ({"v": HANDLE} if "v" in names else {}), **constants
    )


def signatures_file(folder, form):
    """`scale` reads the variable, `add` changes it, `set` replaces it, and `negate` does not use it."""
    assign, read = tflite_layer("ASSIGN_VARIABLE", "v new", ""), tflite_layer("READ_VARIABLE", "v", "old")
    start = {"start" if form == "computed_start" else "new": np.float32([1, 2])}
    doubling = [tflite_layer("ADD", "start start", "new", "AddOptions")] if "start" in start else []
    setup = graph_of("", "", [OPEN, *doubling, assign], **start)
    once = tflite_layer("CALL_ONCE", "", "", "CallOnceOptions", init_subgraph_index=setup)
    begin = [OPEN] if form == "no_start" else [once, OPEN]

    free = {"old": None, "new": None} if form == "growing" else {}
    change = tflite_layer("ADD", "old x", "new", "AddOptions")
    if form == "growing":
        change = tflite_layer("CONCATENATION", "old x", "new", "ConcatenationOptions", axis=0)
    total = tflite_layer("SUM", "old axis", "sum", "ReducerOptions", keep_dims=True)
    scale = [*begin, read, total, tflite_layer("MUL", "x sum", "y", "MulOptions")]
    negate, axis = tflite_layer("NEG", "x", "y"), np.int32([0])
    add = graph_of("x", "y", [*begin, read, change, assign, negate], free)
    if form == "in_a_branch":  # which is handed the handle
        body = graph_of("v x", "y", [read, change, assign, negate])
        branch = tflite_layer(
            "IF", "yes v x", "y", "IfOptions", then_subgraph_index=body, else_subgraph_index=body
        )
        add = graph_of("x", "y", [*begin, branch], yes=np.array(True))
    graphs = {
        "scale": graph_of("x", "y", scale, {"sum": (1,)} | ({"old": None} if free else {}), axis=axis),
        "add": add,
        "set": graph_of("x", "y", [*begin, replace(assign, inputs=("v", "x")), negate]),
        "negate": graph_of("x", "y", [negate]),
    }

    file = writer._Writer(append=False)
    file.model.signatureDefs = []
    for key, graph in graphs.items():
        x, y = ([schema.TensorMapT(name, writer.tensor_indices(graph)[name])] for name in "xy")
        file.model.signatureDefs.append(schema.SignatureDefT(x, y, key, file.add_subgraph(graph)))
    builder = flatbuffers.Builder()
    builder.Finish(file.model.Pack(builder), b"TFL3")
    (path := folder / f"{form}.tflite").write_bytes(builder.Output())
    return path
