"""Rewrites that leave fewer transposes and reshapes."""
