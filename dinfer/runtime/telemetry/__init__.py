"""Spans, counters, and the profiles and traces made of them."""
