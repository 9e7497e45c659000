"""The flags that say what `run` and `infer` do with outputs."""

from pathlib import Path
from typing import Annotated

import typer

OutputNames = Annotated[
    list[str] | None,
    typer.Option("-o", "--output-name", metavar="A,B", help="Outputs to get. [default: all]"),
]
OutputFiles = Annotated[
    list[str] | None,
    typer.Option(
        "-w",
        "--write-outputs-to-file",
        metavar="FILE,FILE",
        help="A file for each output: text, .csv, .npy, .pb or .bin. A .npz or .json takes them all.",
    ),
]
Top = Annotated[int | None, typer.Option("--top", min=1, metavar="K", help="Print the K best classes.")]
LabelFile = Annotated[
    Path | None,
    typer.Option("--labels", metavar="FILE", help="Names for --top: text, or a TFLite file that has them."),
]
