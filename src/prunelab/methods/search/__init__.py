"""The search for a size, which measured budgets, `--max-drop` and `frontier` share."""
