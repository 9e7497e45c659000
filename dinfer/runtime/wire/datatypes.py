"""The Open Inference Protocol's datatypes."""

from typing import Any

import ml_dtypes
import numpy as np

from dinfer.ir.graph import STRING

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{
        f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}")
        for kind in ("INT", "UINT")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": STRING,
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
CONFIG_TYPES = {dtype: f"TYPE_{name.replace('BYTES', 'STRING')}" for dtype, name in DATATYPES.items()}
"""As a model's configuration calls them."""

# The field of InferTensorContents for each datatype that has one, and that field's own type.
CONTENTS_FIELDS: dict[str, tuple[str, np.dtype[Any]]] = {
    "BOOL": ("bool_contents", DTYPES["BOOL"]),
    **{f"INT{bits}": ("int_contents", DTYPES["INT32"]) for bits in (8, 16, 32)},
    **{f"UINT{bits}": ("uint_contents", DTYPES["UINT32"]) for bits in (8, 16, 32)},
    **{
        name: (f"{name.lower()}_contents", DTYPES[name])
        for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")
    },
}
