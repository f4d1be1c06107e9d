"""Pruning and measuring models that generate text. They are too large for whole copies, so all goes layer by layer."""
