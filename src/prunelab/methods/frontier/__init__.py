"""Cuts in rounds, each from the model that the one before left: for a frontier, and for a limit on the drop."""
