"""How a new coordinator takes over what an earlier one has left running."""
