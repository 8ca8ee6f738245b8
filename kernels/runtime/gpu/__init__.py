"""The Triton back end, whose entry point is `backend.TritonOps`. Only `workspace` does not import torch."""
