"""The edits that change a model's shape, and the layers that they may insert."""
