"""How many replicas each stage should have."""
