"""The interface of one kind of cut."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch.fx import Node

from prunelab.methods.auto.analysis import Analysis, Widths
from prunelab.methods.auto.curves import LossCurve, Reader
from prunelab.repair.calibration import Calibration
from prunelab.structure.channels.cost_model import Remainder
from prunelab.structure.edits.kinds import Edit
from prunelab.structure.edits.resizing import Shape
from prunelab.structure.graph.gradients import Watcher


@dataclass(frozen=True)
class Evidence:
    """What the calibration inputs showed.

    `reader` gives the operation at a node with its statistics, or None if it has none. `unit_losses` is each unit's
    loss in the operations that cannot be refitted.
    """

    reader: Callable[[Node], Reader | None]
    unit_losses: np.ndarray
    calibration: Calibration


class Decision(ABC):
    """One kind of cut, at each of the places in a model where it can be made.

    A place, such as a channel group or a block, has a number of units. Its level is how many of them stay, and at
    level 0 it is gone. Under `--stock`, only a kind that `keeps_stock` is asked, and it has to heed `analysis.stock`.
    """

    keeps_stock: ClassVar[bool] = False

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis

    @abstractmethod
    def layers(self) -> list[Sequence[str]]:
        """List, for each place, the modules whose outputs a cut changes."""

    @abstractmethod
    def levels(self, widths: Widths) -> list[np.ndarray]:
        """List, for each place, the levels that it may have, from the largest."""

    @abstractmethod
    def curves(self, evidence: Evidence) -> list[LossCurve]:
        """List, for each place, the order in which its units go, and the loss after each."""

    @abstractmethod
    def leaves(self, remainder: Remainder, levels: np.ndarray) -> Remainder:
        """Return what is left of `remainder` with the places at these levels, of shape (..., places)."""

    def edits(self, levels: np.ndarray, curves: Sequence[LossCurve]) -> list[Edit] | None:
        """Return the edits that make the cut, or None if it failed a check and the plan must be made again."""
        return []

    def ranks(self, levels: np.ndarray, remainder: Remainder) -> dict[str, int]:
        """Return the layers to split once the repair has lowered their ranks. `remainder` is the whole plan's."""
        return {}

    def edits_after_repair(self, levels: np.ndarray) -> list[Edit]:
        """Return the edits that must follow the repair, which needs the original's pixels or tokens to line up."""
        return []

    def input_shape(self, levels: np.ndarray) -> Shape | None:
        """Return the input that the model takes once it is repaired, if that is a smaller one."""
        return None

    def watchers(self, twin_of: Mapping[Node, Node]) -> list[Watcher]:
        """Return hooks for the calibration passes. `twin_of` maps the analysis's nodes to those passes' own."""
        return []

    def limits(self) -> list[tuple[np.ndarray, int]]:
        """Return sets of places, each with how many of them may go altogether."""
        return []

    def ties(self) -> list[np.ndarray]:
        """Return sets of places that move together: each has as many levels, and all are at the same one of theirs."""
        return []

    def record(self, levels: np.ndarray) -> dict[str, Any]:
        """Return entries for the result's details."""
        return {}
