"""Manifold-constrained hyper-connections (mHC), which replace the residual add in DeepSeek V4."""
