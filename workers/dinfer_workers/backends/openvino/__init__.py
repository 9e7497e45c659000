"""ONNX and TFLite subgraphs on OpenVINO's CPU plugin."""

from dinfer_workers.backends.openvino.backend import OpenVinoBackend

__all__ = ["OpenVinoBackend"]
