"""dinfer: a distributed inference runtime."""
