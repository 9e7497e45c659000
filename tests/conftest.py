import os

# The tests' own use of onnxruntime, as a judge, must not report to its makers either.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
