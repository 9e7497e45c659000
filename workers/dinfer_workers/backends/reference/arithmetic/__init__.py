"""Arithmetic that knows no dialect. Images are channels-last: batch, spatial axes, channels."""
