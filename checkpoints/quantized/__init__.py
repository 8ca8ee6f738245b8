"""Reads pre-quantized safetensors models: GPTQ, AWQ, compressed-tensors, FP8, MXFP4 and ModelOpt.

`settings` reads the quantization config, `modules` checks each matrix against it, and `bits` repacks the
matrices for the kernels. Of these three, only `bits` needs torch.
"""
