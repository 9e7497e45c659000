"""Turns a repository's models into the plans that a deployment should have."""
