"""The inputs and outputs of the tools that run or call a model: which they are, and their files."""
