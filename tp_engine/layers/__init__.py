"""A folder for each kind of layer. Its `spec.py` declares it without torch, and its `layer.py` runs it."""
