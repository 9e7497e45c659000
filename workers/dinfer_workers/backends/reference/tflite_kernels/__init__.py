"""TFLite's operators. Integer results equal those of LiteRT's reference kernels, bit for bit."""

from dinfer_workers.backends.reference.kernel import KernelTable

KERNELS = KernelTable()
kernel = KERNELS.register
