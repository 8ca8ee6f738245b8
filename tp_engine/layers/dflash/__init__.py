"""The DFlash drafter."""
