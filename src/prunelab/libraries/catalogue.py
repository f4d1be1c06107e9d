"""Former names, until their importers use `registry.py`."""

from prunelab.libraries.factory import is_factory
from prunelab.libraries.library import ModelSpec
from prunelab.libraries.registry import find_library, library_named

__all__ = ["ModelSpec", "is_factory", "is_registered", "registered"]


def is_registered(name: str) -> bool:
    library = library_named(name)
    return library is not None and library.around_path(name) is None


def registered(name: str) -> str:
    find_library(name)
    return name
