"""Operators that exist only for quantized tensors."""
