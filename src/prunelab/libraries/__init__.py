"""The libraries that models come from and go back to."""
