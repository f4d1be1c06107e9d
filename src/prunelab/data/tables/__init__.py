"""Rows of features: general tables, and the registry of other sources of rows."""
