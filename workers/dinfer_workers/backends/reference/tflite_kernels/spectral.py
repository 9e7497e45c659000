"""The Fourier transform, and the parts of complex numbers."""

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.indices import sizes_of
from dinfer_workers.backends.reference.tflite_kernels.common.operands import FLOAT, dtype_of

_PARTS: dict[str, Kernel] = {"REAL": np.real, "IMAG": np.imag, "COMPLEX_ABS": np.abs}


@kernel("RFFT2D", inputs=2)
def real_fft_2d(site: Site) -> Kernel:
    dtype_of(site.input(0), among=FLOAT)
    dtype_of(site.input(1), among=("int32",))
    dtype_of(site.output, among=("complex64",))

    def run(data: Array, lengths: Array) -> Array:
        shape = sizes_of((*data.shape[:-2], *lengths.reshape(2)))
        return np.fft.rfft2(data.astype(np.float64), shape[-2:], axes=(-2, -1))

    return run


@kernel(*_PARTS, inputs=1)
def complex_part(site: Site) -> Kernel:
    whole = dtype_of(site.input(0), among=("complex64", "complex128"))
    dtype_of(site.output, among=(np.finfo(whole).dtype.name,))
    return _PARTS[site.layer.op_type]
