"""Tensors in files."""

from dinfer.ir.graph import Normalization
from dinfer.ir.tensorfiles.reading import ReadOptions, TensorFile, read_tensor
from dinfer.ir.tensorfiles.sets import read_input_sets, zero_inputs
from dinfer.ir.tensorfiles.values import dequantize, quantize
from dinfer.ir.tensorfiles.writing import check_writable, holds_several, replace_files, write_tensors

__all__ = [
    "Normalization",
    "ReadOptions",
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
