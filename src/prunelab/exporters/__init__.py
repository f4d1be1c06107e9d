"""A model with its scaling, in a form that runs without prunelab."""
