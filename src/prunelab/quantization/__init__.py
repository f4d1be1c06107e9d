"""Scales, rounding and the simulated int8 model."""
