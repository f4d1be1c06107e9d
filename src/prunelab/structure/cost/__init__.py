"""What a model costs: its FLOPs and parameters, and the shapes that decide its layers' times."""
