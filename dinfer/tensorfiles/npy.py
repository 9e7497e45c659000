"""NumPy's .npy files. They never hold pickles."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dinfer.errors import Error, InputError, brief
from dinfer.graph import Array


def read_tensor(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
                raise InputError(f"{path} is not a .npy file; write it with numpy.save.")
        # Mapped, a header that claims more than the file holds is an error and allocates nothing.
        return np.array(np.load(path, mmap_mode="r", allow_pickle=False))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except Error:
        raise
    except Exception as error:
        raise InputError(
            f"{path} is a damaged .npy file, or holds Python objects: {brief(error, 200)}"
        ) from error


def write_tensors(arrays: Mapping[Path, Array]) -> None:
    """Files are replaced only once all have been written, so a failure leaves the old ones as they were."""
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in arrays}
    try:
        for path, array in arrays.items():
            with drafts[path].open("wb") as file:
                np.save(file, _storable(array), allow_pickle=False)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _storable(array: Array) -> Array:
    """The format has no variable-length strings and no bfloat16, all of whose values float32 holds."""
    if array.dtype.hasobject:
        return array.astype(bytes)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
