"""Execution, written once: partition hosts and a driver, over links that are local or gRPC."""
