"""What changes a running engine: pausing, sleeping, new weights, and loading LoRA adapters."""
