"""One layer as files for a bug report."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from dinfer.errors import Error, UsageError
from dinfer.ir.dialects import write_model
from dinfer.ir.graph import Array
from dinfer.ir.tensorfiles import write_tensors
from dinfer.measure.verify.report import Evidence


def check_is_free(folder: Path) -> None:
    """Files of two layers in one folder would be taken for one report."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"--save-repro needs a new or empty folder, which {folder} is not.")


def save_repro(folder: Path, evidence: Evidence, flags: Sequence[str]) -> str:
    """Returns the command that shows the fault again, to be run in `folder`."""
    graph = evidence.graph
    # ONNX's checker wants a shape for each output.
    shaped = {n: replace(graph.tensors[n], shape=array.shape) for n, array in evidence.expected.items()}
    unshaped = {name: info for name, info in shaped.items() if graph.tensors[name].shape is None}
    model = f"layer.{graph.dialect}"
    data = ["-d", "inputs.npz"] if evidence.inputs else []
    command = shlex.join(["dinfer", "verify", model, *data, "--no-optimize", *flags])
    files: Mapping[str, Mapping[str, Array] | None] = {
        "inputs.npz": evidence.inputs,
        "expected.npz": evidence.expected,
        "actual.npz": evidence.actual,
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_model(replace(graph, tensors={**graph.tensors, **unshaped}), folder / model)
        (folder / "command.txt").write_text(command + "\n", encoding="utf-8", errors="surrogateescape")
    except OSError as error:
        raise Error(f"Cannot write to {folder}: {error.strerror}.") from error
    write_tensors(
        {
            folder / file: [(graph.tensors[name], array) for name, array in arrays.items()]
            for file, arrays in files.items()
            if arrays
        }
    )
    return command
