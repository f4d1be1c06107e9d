"""`--stock`: the cuts after which a model's own library can still load it."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from prunelab.libraries.library import Width
from prunelab.libraries.registry import library_of
from prunelab.structure.channels.cut_to_edit import edit_for
from prunelab.structure.edits.kinds import Edit
from prunelab.structure.modules.running import all_close, outputs_of
from prunelab.support.errors import PrunelabError

if TYPE_CHECKING:
    from prunelab.methods.auto.analysis import Analysis


class Stock:
    """What the library says that its configuration can express, confirmed by making such cuts."""

    def __init__(self, analysis: "Analysis") -> None:
        self._analysis, self._library = analysis, library_of(analysis.model)

    def admits(self, edits: Iterable[Edit]) -> bool:
        """Tell whether the library builds the edited model, and that then gives the same outputs."""
        model, example = self._analysis.shaped(edits), self._analysis.problem.example[:2]
        try:
            return all_close(outputs_of(self._library.stock(model), example), outputs_of(model, example))
        except (PrunelabError, RuntimeError):
            return False

    @cached_property
    def ties(self) -> list[dict[int, int]]:
        """For each width that the library can lower: its channel groups' numbers, with the units that a step takes."""
        channel_map = self._analysis.map
        found, cut = list[dict[int, int]](), channel_map.everything()
        for tie in filter(None, map(self._groups_of, self._library.stock_widths(self._analysis.model))):
            further = cut.copy()
            for number, units in tie.items():
                further[channel_map.groups[number].units[:units]] = False
            has_room = all(units < len(channel_map.groups[number]) for number, units in tie.items())
            is_new = not any(tie.keys() & each.keys() for each in found)
            if has_room and is_new and self.admits([edit_for(channel_map, further)]):
                found, cut = [*found, tie], further
        return found

    def _groups_of(self, width: Width) -> dict[int, int]:
        channel_map, found = self._analysis.map, {}
        group_of = np.full(channel_map.unit_count, -1)
        for number, group in enumerate(channel_map.groups):
            group_of[group.units] = number
        for (name, axis), step in width.items():
            ids = channel_map.deps.tensors.get(name, {}).get(axis)
            numbers = [] if ids is None else np.unique(group_of[channel_map.unit_of[ids]]).tolist()
            if ids is not None and len(numbers) == 1 and numbers[0] >= 0:
                found[numbers[0]] = max(step * len(channel_map.groups[numbers[0]]) // len(ids), 1)
        return found
