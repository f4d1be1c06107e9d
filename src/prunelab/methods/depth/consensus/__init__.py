"""Layer Pruning with Consensus, with its distances and the features that they compare."""
