"""How tensors cross between processes: as handles to inline bytes, shared memory or a stream."""
