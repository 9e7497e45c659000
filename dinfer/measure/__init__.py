"""Runs backends to compare their answers and their speed."""
