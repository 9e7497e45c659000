"""Layers that keep state from one time step to the next."""
