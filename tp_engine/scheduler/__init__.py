"""The continuous-batching scheduler, which chooses the tokens of each step and gives them KV cache pages.

Start with `scheduler.py`. Chunked prefill and preemption are in `step_builder.py`, and the prefix hash is in
`sequence.py`. Nothing here holds a tensor.
"""
