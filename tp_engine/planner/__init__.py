"""The memory planner, which sizes the KV cache and chooses the limits that the user left unset.

Where vLLM profiles a forward, this adds up the declared weights and buffers, so it needs no weights and no
device. Start with `fit.py`.
"""
