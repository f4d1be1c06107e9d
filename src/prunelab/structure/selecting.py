"""The module that pickled models name for this layer, since version 0.1 defined it here."""

from prunelab.structure.edits.selecting import SelectInputs

__all__ = ["SelectInputs"]
