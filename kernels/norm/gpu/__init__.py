"""The Triton kernels of RMSNorm and the elementwise operations."""
