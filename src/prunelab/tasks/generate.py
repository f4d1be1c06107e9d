"""The next token of a text."""

from dataclasses import dataclass

from prunelab.tasks.classify import Classify


@dataclass(frozen=True)
class Generate(Classify):
    """The KL divergence of the next token's probabilities. `language/` prunes and measures a model with this task."""

    name = "generate"

    temperature: float = 1.0
