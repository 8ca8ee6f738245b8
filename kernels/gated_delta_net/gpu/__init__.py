"""The Triton kernels of Gated DeltaNet."""
