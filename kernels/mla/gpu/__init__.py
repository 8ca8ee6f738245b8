"""The Triton kernels of multi-head latent attention (MLA).

Start with `dispatch.py`. MLA decoding, which is FlashMLA's job in vLLM, is in `absorbed.py`. Most prefills
take `decompressed.py`, and DeepSeek's sparse attention takes `sparse.py`.
"""
