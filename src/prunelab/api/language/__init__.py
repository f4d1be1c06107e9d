"""The public functions, for a model that generates text. Each hands such a model over to its namesake here."""
