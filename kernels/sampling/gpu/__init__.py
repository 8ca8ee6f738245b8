"""The Triton kernels of sampling and logit processing."""
