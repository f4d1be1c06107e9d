"""`frontier` beside smaller inputs, Torch-Pruning and smaller networks."""
