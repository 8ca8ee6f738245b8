"""The engine's own checkpoints, which `convert` and `build` write."""
