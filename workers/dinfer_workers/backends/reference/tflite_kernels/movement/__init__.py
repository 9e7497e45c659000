"""Operators that select, arrange or repeat elements."""
