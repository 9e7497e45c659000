"""The onnxruntime backend on a GPU. It takes only the layers that the provider runs itself."""

import contextlib
import ctypes
import io
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any, ClassVar

from dinfer.backend import BackendError, Device, Graph, UsageError, Workload
from dinfer.errors import brief, listing
from dinfer_workers.backends.index_checks import unchecked_indices, with_checked_indices
from dinfer_workers.backends.onnxruntime.backend import OnnxRuntimeBackend
from dinfer_workers.backends.onnxruntime.provider import explain, onnxruntime
from dinfer_workers.backends.onnxruntime.versions import trial_model

CUDA = "CUDAExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"
_DRIVER = "libcuda.so.1"


class CudaBackend(OnnxRuntimeBackend):
    summary = f"ONNX and TFLite: every layer that onnxruntime {onnxruntime.__version__} has a CUDA kernel for"
    models_take_turns = True
    defaults: ClassVar[Mapping[str, bool | int | float | str]] = {
        **OnnxRuntimeBackend.defaults,
        "provider": CUDA,
        "provider_options": "",
        "tf32": False,
    }
    # TensorRT's own options name plug-ins to load and folders to write.
    privileged = (*OnnxRuntimeBackend.privileged, "provider_options")
    resources: ClassVar[Mapping[str, float]] = {"GPU": 1}

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(options)
        name = self.options["provider"]
        # Left to itself, CUDA multiplies float32 with 10 bits of mantissa on recent GPUs.
        settings = {"use_tf32": str(int(self.options["tf32"]))} if name == CUDA else {}
        settings |= _parse_settings(self.options["provider_options"])
        self.provider = replace(self.provider, name=name, options=settings)

    def device(self) -> Device:
        name = self.provider.name
        if name not in onnxruntime.get_available_providers():
            raise BackendError(_why_absent(name))
        if name in (CUDA, _TENSORRT) and (problem := _load_nvidia_libraries()):
            raise BackendError(problem)
        try:
            self.provider.open(trial_model(), self.provider.session_options(threads=1))
        except Exception as error:
            raise BackendError(f"{name} cannot start: {brief(explain(error), 300)}") from error
        return Device(name.removesuffix("ExecutionProvider").lower())

    def support(self, subgraph: Graph) -> Mapping[str, str]:
        layers = subgraph.layers if subgraph.dialect == "onnx" else ()  # others come back here once lowered
        unchecked = {layer.name: reason for layer in layers if (reason := unchecked_indices(layer))}
        return {**unchecked, **super().support(subgraph)}

    def _compile_onnx(self, subgraph: Graph, threads: int, is_lowered: bool) -> Workload:
        """Unlike the CPU's kernels, those of a GPU cannot report an index that is out of range."""
        return with_checked_indices(
            subgraph, partial(super()._compile_onnx, threads=threads, is_lowered=is_lowered)
        )


def _parse_settings(text: str) -> dict[str, str]:
    pairs = [entry.partition("=") for entry in text.split(",") if entry]
    if not all(key and equals for key, equals, _ in pairs):
        raise UsageError(f"The option provider_options takes KEY=VALUE,KEY=VALUE, not {text!r}.")
    return {key: value for key, _, value in pairs}


def _why_absent(name: str) -> str:
    if name != CUDA:
        return f"This onnxruntime has no {name!r}; it has {listing(onnxruntime.get_available_providers())}."
    try:
        wanted = f"onnxruntime-gpu=={version('onnxruntime-gpu')}"
    except PackageNotFoundError:
        return "This onnxruntime has no CUDA provider; install dinfer[gpu]."
    return (
        "The package onnxruntime has overwritten the files of onnxruntime-gpu; "
        f"run `pip install --force-reinstall --no-deps {wanted}`."
    )


def _load_nvidia_libraries() -> str | None:
    """Says what is missing, which onnxruntime only prints. pip puts the libraries on no search path."""
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return f"This machine has no NVIDIA driver ({_DRIVER} cannot be loaded)."
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        onnxruntime.preload_dlls()
    missing = re.findall(r"Failed to load (\S+):", printed.getvalue())
    return f"The CUDA provider lacks {listing(missing)}; install dinfer[gpu]." if missing else None
