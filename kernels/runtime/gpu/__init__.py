"""The Triton back end. `backend.TritonOps` is the way in; `workspace` alone imports no torch."""
