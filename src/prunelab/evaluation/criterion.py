"""A test of validation samples by which models are judged in place of accuracy."""

from typing import ClassVar, Protocol

from torch import Tensor, nn

from prunelab.data import Feed


class Criterion(Protocol):
    """A test that each of some validation samples passes or fails. The share that passes is a model's score."""

    # The score's key in results, its name in messages, and what the samples that count are called.
    name: ClassVar[str]
    title: ClassVar[str]
    counted: ClassVar[str]

    @property
    def count(self) -> int:
        """The number of samples that count."""

    def passes(self, model: nn.Module, val: Feed) -> Tensor:
        """Return one boolean for each sample that counts. `val` feeds the validation samples at the model's size."""

    def repeats(self, labels: Tensor, usual: Tensor) -> Tensor:
        """Return how often to train on each sample with these labels, so as to pass, in place of the `usual` counts."""
