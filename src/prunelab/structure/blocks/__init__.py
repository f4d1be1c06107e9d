"""Residual blocks and chains of Linear layers, which can be removed whole."""
