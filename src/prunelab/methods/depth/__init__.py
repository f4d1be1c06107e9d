"""Methods that remove whole blocks or layers."""
