"""The model's forward pass on one rank, and its weights on the device."""
