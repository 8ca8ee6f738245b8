"""The kinds of layer, with a folder for each.

In each, `spec.py` declares the layer without importing torch, and `layer.py` has its forward pass.
"""
