"""The forward on one rank: its blocks, its weights on the device, and the paged KV cache."""
