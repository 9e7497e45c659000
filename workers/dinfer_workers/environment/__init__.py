"""Workers for backends that need a Python environment of their own."""
