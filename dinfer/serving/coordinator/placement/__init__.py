"""Pure functions that choose workers and nodes."""
