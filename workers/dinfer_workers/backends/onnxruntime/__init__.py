"""The onnxruntime backend, which `cuda` extends."""
