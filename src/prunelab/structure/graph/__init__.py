"""A model's graph from `torch.export`, and ways to run it and to read its layers."""
