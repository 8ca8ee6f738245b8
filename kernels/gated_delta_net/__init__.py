"""The kernels of Gated DeltaNet, and the cases that check them."""
