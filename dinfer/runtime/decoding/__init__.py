"""Runs a decoder step by step, with each stream's cache on the workers of its stages."""
