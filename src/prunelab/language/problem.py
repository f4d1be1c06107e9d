"""What a method is given to prune a model that generates, and what it returns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from prunelab.artifact import Artifact
from prunelab.artifact.quantization import NumberFormat
from prunelab.language.distilling import Teacher
from prunelab.language.examples import Corpus, Tokens
from prunelab.language.sensitivity import Sensitivity, sensitivities
from prunelab.language.shapes import Shapes
from prunelab.language.vocabulary import Level
from prunelab.methods import Budget
from prunelab.methods.problem import Recovery
from prunelab.structure.cost import count_params
from prunelab.structure.modules.tensors import protected_modules
from prunelab.training import Trainer, TrainingSettings
from prunelab.training.pricing import FLOP

# The tokens that show how much each branch matters, and those of one pass with gradients.
WEIGHING_TOKENS, GRADIENT_TOKENS = 4096, 512
# The repair takes so many tokens for each unit of the MLP, and at least and at most these.
TOKENS_PER_UNIT, FEWEST_TOKENS, MOST_TOKENS = 6, 2**14, 2**16
# Under `--time` it may take this share, at so many passes over each token.
SHARE_OF_TIME, PASSES = 0.15, 6


@dataclass
class Pruned:
    """A cut model, with the method's record and the steps that it took."""

    artifact: Artifact
    details: dict[str, Any] = field(default_factory=dict)
    steps: int = 0
    training: TrainingSettings | None = None


@dataclass(frozen=True)
class TextProblem:
    """A model to prune, and the terms on which to do it. It has no test data. The fields are those of `Problem`."""

    shapes: Shapes
    train: Corpus
    val: Corpus
    teacher: Teacher
    budget: Budget
    precision: NumberFormat
    protect: tuple[str, ...]
    round_to: int | None
    trainer: Trainer
    recovery: Recovery
    repairs: bool
    seed: int
    # The seconds that `--time` gives each cut, or 0.
    seconds: float = 0.0
    # The smaller vocabularies that the model may be cut to.
    vocabularies: Sequence[Level] = ()

    @contextmanager
    def inference(self) -> Iterator[None]:
        with torch.no_grad(), self.shapes.decoder.arithmetic():
            yield

    def batches(self, tokens: int) -> list[Tokens]:
        """Return a sample of the training texts with about so many tokens."""
        return self.train.within(tokens).batches(self.shapes.decoder.weight.device)

    def calibration(self, samples: int | None) -> list[Tokens]:
        """Return the texts to repair on: so many, or by default as many as the MLP needs or the time affords."""
        if samples:
            return self.train.first(samples).batches(self.shapes.decoder.weight.device)
        afforded = SHARE_OF_TIME * self.seconds / (PASSES * FLOP * count_params(self.shapes.decoder.model))
        needed = max(TOKENS_PER_UNIT * self.shapes.sizes.mlp, FEWEST_TOKENS, int(afforded))
        return self.batches(min(needed, MOST_TOKENS))

    @cached_property
    def sensitivities(self) -> list[list[Sensitivity]]:
        decoder = self.shapes.decoder
        batches = self.train.within(WEIGHING_TOKENS).batches(decoder.weight.device, GRADIENT_TOKENS)
        # A run that resumes finds these again, at another point in its course.
        with self.inference(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.seed)
            return sensitivities(decoder, batches)

    @cached_property
    def protected(self) -> set[nn.Module]:
        return protected_modules(self.shapes.decoder.model, self.protect)

    @property
    def removable(self) -> list[int]:
        """The numbers of the layers that may go."""
        if "layers" in self.shapes.held:
            return []
        return [n for n, layer in enumerate(self.shapes.decoder.layers) if self.protected.isdisjoint(layer.modules())]
