"""Rewrites that fold a layer into a constant or into its neighbour."""
