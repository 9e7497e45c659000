"""Generates load on any server of the Open Inference Protocol, and reports how it coped."""
