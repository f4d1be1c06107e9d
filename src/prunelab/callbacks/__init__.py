"""Percentile Pruning for other libraries' trainers: `prunelab.callbacks.lightning` and `.transformers`."""
