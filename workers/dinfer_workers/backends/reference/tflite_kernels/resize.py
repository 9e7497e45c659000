"""Resizing images."""

from dinfer.graph import Array
from dinfer_workers.backends.reference.arithmetic.resize import interpolate_linearly, source_coordinates
from dinfer_workers.backends.reference.kernel import Kernel, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.operands import FLOAT, dtype_of, require_rank


@kernel("RESIZE_BILINEAR", inputs=2)
def resize_bilinear(site: Site) -> Kernel:
    dtype_of(site.input(0), site.output, among=FLOAT)
    dtype_of(site.input(1), among=("int32",))
    require_rank(4, site.input(0))
    corners, centers = bool(site.options.get("align_corners")), bool(site.options.get("half_pixel_centers"))
    require(not (corners and centers), "align_corners and half_pixel_centers exclude each other")

    def run(image: Array, size: Array) -> Array:
        height, width = size.tolist()
        if min(height, width) <= 0:
            raise ValueError(f"cannot resize to {height} by {width}")
        # Columns first: the second pass is the larger when enlarging, and rows are cheaper to gather.
        for axis, length in ((2, width), (1, height)):
            coordinates = source_coordinates(image.shape[axis], length, corners, centers)
            image = interpolate_linearly(image, axis, coordinates)
        return image

    return run
