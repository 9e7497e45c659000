"""Proves that a model answers each row of a batch as it would answer that row alone.

The batch's size is a symbol, and every tensor gets a shape in terms of it (`sizes`, `values`). A dialect has
a rule for each operator, written with the other modules here, and `trace` applies them layer by layer.
What no rule can prove counts as mixing rows.
"""
