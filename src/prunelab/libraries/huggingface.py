"""Former names, until their importers use `registry.py`."""

from prunelab.libraries.library import PREPROCESSOR_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from prunelab.libraries.transformers import Transformers

__all__ = ["PREFIX", "PREPROCESSOR_CONFIG", "TOKENIZER", "TOKENIZER_CONFIG", "has_softmax", "is_huggingface"]
PREFIX = Transformers.prefix
has_softmax = Transformers().has_softmax
is_huggingface = Transformers().made
