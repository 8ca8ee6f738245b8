"""Manifold-constrained hyper-connections (mHC), DeepSeek V4's residual of several streams."""
