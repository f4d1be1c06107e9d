"""Rows of features: packet tables, captures and general tables."""
