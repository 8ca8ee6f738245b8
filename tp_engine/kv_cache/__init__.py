"""The paged KV cache, the prefix cache, and the recurrent states of hybrid models.

A page is what vLLM calls a KV cache block. Layers declare their caches with the specs in `spec.py`, and
`layout.py` arranges those into cache groups that share one pool of pages. On the leader, `coordinator.py`
drives a manager for each kind of cache. On every rank, `tensors.py` holds the memory.
"""
