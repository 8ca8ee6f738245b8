"""The kernels of RMSNorm and the elementwise operations, and the cases that check them."""
