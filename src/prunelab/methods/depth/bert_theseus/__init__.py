"""BERT-of-Theseus, with the runs of layers that it replaces."""
