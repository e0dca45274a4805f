"""Single tensors: their layout in memory, their shards, and whether a kernel may use them."""
