"""ONNX's operators: `onnx.reference`, and kernels of dinfer's own where that is wrong, lacking or slow.

Inside bodies, and after operators that ONNX does not define, types and shapes are unknown until run time.
"""

from dinfer_workers.backends.reference.kernel import KernelTable
from dinfer_workers.backends.reference.onnx_kernels.common.evaluator import evaluated

KERNELS = KernelTable(fallback=evaluated, strings_are_text=True)
kernel = KERNELS.register
