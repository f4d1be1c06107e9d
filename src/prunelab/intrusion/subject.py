"""What this package needs to know of the model that a command works on."""

from typing import Any, Protocol, Self

from torch import nn

from prunelab.artifact import Manifest
from prunelab.data import Data, Feed, Samples
from prunelab.targets.deployed import Deployed


class Subject(Protocol):
    """A model with its data: a frozen dataclass of `api`, which cannot be imported from here."""

    @property
    def manifest(self) -> Manifest: ...

    @property
    def model(self) -> nn.Module: ...

    @property
    def data(self) -> Data: ...

    @property
    def example(self) -> Any: ...

    @property
    def class_names(self) -> list[str]: ...

    @property
    def is_plain(self) -> bool: ...

    @property
    def validates_on_training_rows(self) -> bool: ...

    def feed(self, samples: Samples) -> Feed: ...

    def deployed(self, model: nn.Module) -> Deployed: ...

    def with_fields(self, **fields: Any) -> Self: ...
