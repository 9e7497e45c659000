"""Reads a version as the scan found it, and not one that is being written."""

import os
from collections.abc import Mapping
from pathlib import Path

from dinfer.dialects.copies import changed
from dinfer.dialects.files import files_of
from dinfer.graph import Graph
from dinfer.network import read_graphs
from dinfer.repository.entries import Version, stamp_of
from dinfer.repository.writing import check_finished


def read_snapshot(version: Version, may_change: bool = False) -> Mapping[str, Graph]:
    """Where files are not expected to change, whoever started the server has said that they are finished."""
    if not isinstance(version.source, str | os.PathLike):
        return read_graphs(version.source)
    if may_change:
        check_finished(files_of(Path(version.source)))
    graphs = read_graphs(version.source)
    if stamp_of(file for file, *_ in version.stamp) != version.stamp:
        raise changed(version.source)
    return graphs
