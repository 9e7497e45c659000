"""An optional is its value, or None. onnx.reference wraps it in a list that it then fails to unwrap."""

from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.onnx_kernels import kernel


@kernel("Identity", "Optional", inputs=(0, 1))
def unchanged(site: Site) -> Kernel:
    return lambda value=None: value
