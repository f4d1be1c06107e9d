"""The libraries that models come from: a file for each, behind `library.Library` and listed in `registry.py`."""
