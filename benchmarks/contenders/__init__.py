"""The contenders of peers.py, and what starts, loads and reports them."""
