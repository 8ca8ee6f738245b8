"""The Triton kernels of paged attention."""
