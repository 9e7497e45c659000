"""Runs the Python models of a Triton repository."""
