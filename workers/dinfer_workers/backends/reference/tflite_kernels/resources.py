"""Variables and hash tables. A handle is the key under which the run's memory holds the resource."""

from functools import cache
from typing import Any

import numpy as np

from dinfer.ir.graph import Array, TensorInfo
from dinfer_workers.backends.reference.kernel import Kernel, Memory, Site, require
from dinfer_workers.backends.reference.program import read_only
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.operands import dtype_of

_TABLE_TYPES = ("int64", "object")


@kernel("CALL_ONCE", inputs=0, outputs=0)
def call_once(site: Site) -> Kernel:
    graph = site.option("init_subgraph_index")
    require(not graph.inputs and not graph.outputs, "its subgraph has inputs or outputs")
    body, done = site.body("init_subgraph_index"), f"called {id(graph)}"

    def after_setup(memory: Memory) -> Memory:
        body((), (memory,))
        return {**memory, done: True}

    # Each request without a sequence starts afresh, and should not have to load a vocabulary again.
    from_nothing = cache(lambda: after_setup({}))

    def run(memory: Memory) -> tuple[()]:
        if done not in memory:
            memory.update(after_setup(memory) if memory else from_nothing())
        return ()

    return run


@kernel("VAR_HANDLE", inputs=0)
def variable_handle(site: Site) -> Kernel:
    _require_handle(site.output)
    handle = f"the variable {site.options.get('container', b'')!r}/{site.options.get('shared_name', b'')!r}"
    return lambda _memory: handle


@kernel("ASSIGN_VARIABLE", inputs=2, outputs=0)
def assign_variable(site: Site) -> Kernel:
    _require_handle(site.input(0))
    dtype_of(site.input(1))

    def run(handle: str, value: Array, memory: Memory) -> tuple[()]:
        memory[handle] = read_only(value.copy())  # the value may be a view of the caller's input
        return ()

    return run


@kernel("READ_VARIABLE", inputs=1)
def read_variable(site: Site) -> Kernel:
    _require_handle(site.input(0))
    dtype = dtype_of(site.output)

    def run(handle: str, memory: Memory) -> Any:
        if handle not in memory or memory[handle].dtype != dtype:
            raise ValueError(f"{handle} has not been given a {dtype} value")
        return memory[handle]

    return run


@kernel("HASHTABLE", inputs=0)
def table_handle(site: Site) -> Kernel:
    _require_handle(site.output)
    handle = f"the table {site.options.get('table_id', 0)}"
    return lambda _memory: handle


@kernel("HASHTABLE_IMPORT", inputs=3, outputs=0)
def import_table(site: Site) -> Kernel:
    """Keys and values are int64 or strings."""
    _require_handle(site.input(0))
    dtype_of(site.input(1), among=_TABLE_TYPES)
    dtype_of(site.input(2), among=_TABLE_TYPES)

    def run(handle: str, keys: Array, values: Array, memory: Memory) -> tuple[()]:
        if handle not in memory:  # only the first import counts, and in it the first of equal keys
            memory[handle] = dict(
                zip(keys.ravel()[::-1].tolist(), values.ravel()[::-1].tolist(), strict=True)
            )
        return ()

    return run


@kernel("HASHTABLE_FIND", inputs=3)
def find_in_table(site: Site) -> Kernel:
    """Keys and values are int64 or strings."""
    _require_handle(site.input(0))
    dtype_of(site.input(1), among=_TABLE_TYPES)
    dtype = dtype_of(site.input(2), site.output, among=_TABLE_TYPES)

    def run(handle: str, keys: Array, default: Array, memory: Memory) -> Array:
        if handle not in memory:
            raise ValueError(f"nothing has been imported into {handle}")
        table, missing = memory[handle], default.flat[0]
        return np.array([table.get(key, missing) for key in keys.ravel().tolist()], dtype).reshape(keys.shape)

    return run


@kernel("HASHTABLE_SIZE", inputs=1)
def table_size(site: Site) -> Kernel:
    _require_handle(site.input(0))
    dtype_of(site.output, among=("int64",))
    return lambda handle, memory: np.array([len(memory.get(handle, ()))])


def _require_handle(info: TensorInfo) -> None:
    require(info.dtype is None, f"{info.name!r} is {info.dtype}, not a resource")
