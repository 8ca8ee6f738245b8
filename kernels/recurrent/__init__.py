"""What the recurrent layers, Gated DeltaNet and Mamba-2, have in common."""
