"""Accuracy under shift, corruption and attack."""
