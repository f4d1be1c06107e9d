"""The search for a size, which measured budgets, `--max-drop`, `prune` with no budget and `frontier` share."""
