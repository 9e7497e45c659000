"""What `dinfer run` does with a model: times it, compares its answers, and looks inside it."""
