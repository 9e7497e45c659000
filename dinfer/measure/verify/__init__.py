"""Compares the answers of two backends."""
