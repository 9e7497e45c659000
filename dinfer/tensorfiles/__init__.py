"""Tensors in files."""

from dinfer.tensorfiles.npy import read_tensor, write_tensors

__all__ = ["read_tensor", "write_tensors"]
