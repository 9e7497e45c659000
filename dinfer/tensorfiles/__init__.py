"""Tensors in files."""

from dinfer.graph import Normalization
from dinfer.tensorfiles.reading import Reading, TensorFile, read_tensor
from dinfer.tensorfiles.sets import read_input_sets, zero_inputs
from dinfer.tensorfiles.values import dequantize, quantize
from dinfer.tensorfiles.writing import check_writable, holds_several, replace_files, write_tensors

__all__ = [
    "Normalization",
    "Reading",
    "TensorFile",
    "check_writable",
    "dequantize",
    "holds_several",
    "quantize",
    "read_input_sets",
    "read_tensor",
    "replace_files",
    "write_tensors",
    "zero_inputs",
]
