"""Fault injection, which a worker can carry out and `dinfer.testing` makes public."""
