"""The KV cache and the recurrent states: their specs, the pool and its prefix cache, and their tensors."""
