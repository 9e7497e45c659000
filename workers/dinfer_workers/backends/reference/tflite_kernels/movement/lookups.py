"""Look-ups of rows in a table that is an operand."""

import math

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Refusal, Site, require
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.indices import checked, coordinates, sizes_of
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    QUANTIZED,
    dtype_of,
)

_SUM, _MEAN, _ROOT_OF_SQUARES = range(3)


@kernel("EMBEDDING_LOOKUP", inputs=2)
def embedding_lookup(site: Site) -> Kernel:
    """A quantized table gives floats only if it is symmetric: per tensor, per row or per block."""
    dtype_of(site.input(0), among=("int32",))
    table = site.input(1)
    if dtype_of(table) == dtype_of(site.output):
        require(not site.layer.captures, "a table that is quantized in blocks must give floats")
        return lambda ids, rows: rows[checked(ids, rows.shape[0])]
    dtype_of(site.output, among=(*FLOAT, "float16"))
    dtype_of(table, among=(*QUANTIZED, "int4", "int2"))
    if site.layer.captures:
        require(set(table.details["scale_tensors"]) == {"scales"}, "its table has zero points")
        return _scaled_rows
    if table.quantization is None or any(table.quantization.zero_points) or table.quantization.axis:
        raise Refusal("its table is not quantized symmetrically, as a whole or row by row")
    scales = np.array(table.quantization.scales, np.float32)
    return lambda ids, rows: _scaled_rows(ids, rows, np.broadcast_to(scales, rows.shape[0]))


def _scaled_rows(ids: Array, rows: Array, scales: Array) -> Array:
    """Each row has the same number of scales, one for each of its blocks."""
    picked = rows[checked(ids, rows.shape[0])].astype(np.int8)  # old files call signed bytes uint8
    factors = scales.reshape(rows.shape[0], -1, 1)[ids].astype(np.float32)
    blocks = picked.reshape(*factors.shape[:-1], rows[0].size // factors.shape[-2])
    return np.asarray(blocks * factors).reshape(picked.shape)


@kernel("EMBEDDING_LOOKUP_SPARSE", inputs=5)
def sparse_embedding_lookup(site: Site) -> Kernel:
    """float32."""
    dtype_of(*site.inputs[:3], among=("int32",))
    dtype_of(*site.inputs[3:], site.output, among=FLOAT)
    combiner = site.options.get("combiner", _SUM)
    require(combiner in (_SUM, _MEAN, _ROOT_OF_SQUARES), f"its combiner {combiner} is unknown")

    def run(ids: Array, indices: Array, dense_shape: Array, weights: Array, rows: Array) -> Array:
        bags = sizes_of(dense_shape[:-1])
        places = coordinates(indices.reshape(ids.size, len(bags) + 1)[:, :-1], bags)
        bag_of = np.ravel_multi_index(places, bags) if bags else np.zeros_like(ids)
        weights = weights.reshape(ids.size, *[1] * (rows.ndim - 1))

        def total(terms: Array) -> Array:
            sums = np.zeros(sizes_of((math.prod(bags), *terms.shape[1:])), np.float32)
            np.add.at(sums, bag_of, terms)
            return sums

        sums = total(rows[checked(ids, rows.shape[0])] * weights)
        if combiner != _SUM:
            divisors = total(weights) if combiner == _MEAN else np.sqrt(total(weights * weights))
            sums[bag_of] /= divisors[bag_of]
        return sums.reshape(*bags, *rows.shape[1:])

    return run


@kernel("HASHTABLE_LOOKUP", inputs=3, outputs=2)
def sorted_lookup(site: Site) -> Kernel:
    dtype_of(*site.inputs[:2], among=("int32",))
    dtype = dtype_of(site.input(2), site.output)
    dtype_of(site.outputs[1], among=("uint8",))

    def run(wanted: Array, keys: Array, rows: Array) -> tuple[Array, Array]:
        hits = np.isin(wanted, keys)
        found = np.full(wanted.shape + rows.shape[1:], b"" if dtype.kind == "O" else 0, dtype)
        found[hits] = rows[np.searchsorted(keys, wanted[hits])]
        return found, hits

    return run
