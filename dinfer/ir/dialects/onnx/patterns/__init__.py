"""ONNX's answers to the questions that passes ask about layers."""
