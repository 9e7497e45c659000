"""Random draws that onnx.reference cannot make for every shape."""

import numpy as np

from dinfer.ir.dialects.onnx.tensors import to_dtype
from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.onnx_kernels import kernel


@kernel("Bernoulli", inputs=1)
def bernoulli(site: Site) -> Kernel:
    seed = site.options.get("seed")
    generator = np.random.default_rng(None if seed is None else abs(hash(seed)))
    dtype = to_dtype(site.options["dtype"]) if "dtype" in site.options else None
    return lambda chance: np.asarray(generator.random(chance.shape) < chance, dtype or chance.dtype)
