"""Rewrites of graphs. Each returns the very graph it was given if it changes nothing.

They know no operator: they put the questions in `dinfer.ir.dialects.patterns` to the graph's dialect.
"""

from dinfer.compiler.passes.pipeline import Optimization, optimize

__all__ = ["Optimization", "optimize"]
