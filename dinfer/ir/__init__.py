"""Models and tensors as data, and the files that hold them."""
