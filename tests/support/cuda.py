"""The tests run `cuda` on a GPU where there is one, and otherwise on the CPU's provider."""

import onnxruntime
import pytest

HAS_CUDA = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
OPTIONS = {} if HAS_CUDA else {"provider": "CPUExecutionProvider"}
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="this onnxruntime has no CUDA provider")
