"""A small network that is trained from scratch in the place of a plain MLP."""
