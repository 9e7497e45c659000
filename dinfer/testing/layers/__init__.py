"""The layer tests that every backend shares."""
