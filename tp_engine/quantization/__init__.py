"""The weight formats that the kernels read, and which matrix gets which. Nothing here imports torch."""
