"""Graph capture, cost, and the only code that changes a model's shape."""
