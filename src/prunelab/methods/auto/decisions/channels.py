"""Cutting channels. A place is a channel group."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunelab.methods.auto.analysis import Widths
from prunelab.methods.auto.curves import LossCurve, Reader, curve_of
from prunelab.methods.auto.decisions.decision import Decision, Evidence
from prunelab.methods.width.allocation import Allocation
from prunelab.methods.width.narrowing import groups_record
from prunelab.structure.channels.cost_model import Remainder
from prunelab.structure.channels.groups import ChannelGroup
from prunelab.structure.edits.kinds import Edit
from prunelab.structure.modules.running import CONVOLUTIONS
from prunelab.support.console import progress


class CutChannels(Decision):
    keeps_stock = True

    def layers(self) -> list[Sequence[str]]:
        return [group.layers for group in self.analysis.map.groups]

    def levels(self, widths: Widths) -> list[np.ndarray]:
        analysis, budget = self.analysis, self.analysis.problem.budget
        # Of the budget, only `width` bears on the counts that a group may have.
        budget = replace(budget, limits=tuple(budget.of_kind("width")))
        allowed = Allocation(analysis.map, budget, widths.exact, analysis.options.min_width, analysis.engine.frozen)
        each_own = replace(widths, timed=False) if analysis.stock else widths
        found = [
            each_own.among(np.array(counts), group.channels_per_unit, self._convolves(group))
            for group, counts in zip(analysis.map.groups, allowed.levels(), strict=True)
        ]
        return _in_step(found, analysis.stock.ties, widths) if analysis.stock else found

    def ties(self) -> list[np.ndarray]:
        return [np.array(sorted(tie)) for tie in self.analysis.stock.ties] if self.analysis.stock else []

    def curves(self, evidence: Evidence) -> list[LossCurve]:
        groups = self.analysis.map.groups
        return [
            curve_of(list(self._readers(group, evidence)), torch.from_numpy(evidence.unit_losses[group.units]))
            for group in progress(groups, "Pricing", len(groups))
        ]

    def leaves(self, remainder: Remainder, levels: np.ndarray) -> Remainder:
        return replace(remainder, units=levels)

    def edits(self, levels: np.ndarray, curves: Sequence[LossCurve]) -> list[Edit] | None:
        channel_map, engine = self.analysis.map, self.analysis.engine
        cut, frozen = channel_map.everything(), len(engine.frozen)
        for group, curve, count in zip(channel_map.groups, curves, levels, strict=True):
            # A group at level 0 goes with its block.
            if count:
                cut[group.units[curve.order[: len(group) - count]]] = False
        _, narrowing = engine.checked(lambda: cut if len(engine.frozen) == frozen else channel_map.everything())
        if len(engine.frozen) > frozen:
            return None
        return [narrowing] if narrowing.selections else []

    def record(self, levels: np.ndarray) -> dict[str, Any]:
        return groups_record(self.analysis.engine, levels.tolist())

    def _convolves(self, group: ChannelGroup) -> bool:
        return any(isinstance(self.analysis.model.get_submodule(name), CONVOLUTIONS) for name in group.layers)

    def _readers(self, group: ChannelGroup, evidence: Evidence) -> Iterator[tuple[Reader, Tensor]]:
        """Yield the operations that read the group, each with its columns for each unit, of shape (units, columns)."""
        channel_map = self.analysis.map
        place = np.full(channel_map.unit_count, -1)
        place[group.units] = np.arange(len(group))
        for consumer in channel_map.readers(group):
            reader = evidence.reader(consumer.node)
            if reader:
                units = place[channel_map.unit_of[channel_map.deps.ids(consumer.source, consumer.axis)]]
                by_column = np.tile(units, len(reader.inverse) // len(units))
                columns = np.argsort(by_column, kind="stable")[(by_column < 0).sum() :]
                yield reader, torch.from_numpy(columns.reshape(len(group), -1))


def _in_step(allowed: list[np.ndarray], ties: list[dict[int, int]], widths: Widths) -> list[np.ndarray]:
    """Return the levels at which all the groups of a tie have lost as many steps. Any other group stays whole."""
    found = [levels[:1] for levels in allowed]
    for tie in ties:
        first = next(iter(tie))
        whole = allowed[first][0]
        steps = np.arange(whole // tie[first] + 1)
        for group, units in tie.items():
            steps = steps[np.isin(allowed[group][0] - units * steps, allowed[group])]
        if len(steps):
            # Where each width has to be timed, only some of those that all allow.
            steps = (whole - replace(widths, fast=1).among(whole - tie[first] * steps)) // tie[first]
            for group, units in tie.items():
                found[group] = allowed[group][0] - units * steps
    return found
