"""What `run` and `infer` print of an output's best classes."""

from collections.abc import Mapping, Sequence
from typing import Any

from dinfer.cli.console import print_line


def print_top(name: str, rows: Sequence[Sequence[Mapping[str, Any]]]) -> None:
    for number, row in enumerate(rows):
        print_line(f"{name}:" if len(rows) == 1 else f"{name}, row {number}:")
        for entry in row:
            score = f"{entry['score']:.4g}" if isinstance(entry["score"], float) else entry["score"]
            print_line(f"{entry['index']:>7}  {score:<10} {entry['label'] or ''}".rstrip())
