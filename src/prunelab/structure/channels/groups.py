"""From a dependency graph to channel groups and their analytic cost.

A unit is a set of tied ids: the smallest thing that can be cut. Units that occur in the same axes, equally
often, form a group. The cost of a cut therefore depends only on how many units each group keeps.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.fx import Node

from prunelab.structure.channels.dependencies import FIXED, Consumer, DependencyGraph, FrozenReason, Ids
from prunelab.structure.cost import Cost
from prunelab.structure.graph.capturing import Graph, module_of, operation, shape_of
from prunelab.support.errors import listing

INSEPARABLE = "they are all tied to one another"


class CostTerms:
    """One term for each product and parameter. `occurrences[axis, unit]` counts a unit's positions on an axis."""

    def __init__(self, deps: DependencyGraph, unit_of: np.ndarray, unit_count: int) -> None:
        graph = deps.graph
        self._batch = shape_of(graph.input)[0]
        parameters = dict(graph.model.named_parameters(remove_duplicate=False))
        # Anything else is computed once, whatever the batch.
        per_input = _computed_per_input(graph)
        flops = [(count * (1 if n in per_input else self._batch), widths) for n, count, widths in deps.products]
        params = [(parameters[n].numel(), list(axes.values())) for n, axes in deps.tensors.items() if n in parameters]
        terms = flops + params
        self.is_flops = np.arange(len(terms)) < len(flops)
        # For each term: the module that does the product, or the parameter's name.
        self.places = [module_of(node) for node, _, _ in deps.products] + [n for n in deps.tensors if n in parameters]
        # Axis 0 has width 1, and fills up the terms that have fewer factors.
        axes = [np.array([FIXED]), *(ids for _, widths in terms for ids in widths)]
        self._widths = np.array([len(ids) for ids in axes], np.int64)
        rows, columns = np.repeat(np.arange(len(axes)), self._widths), unit_of[np.concatenate(axes)]
        self.occurrences = sparse.csc_matrix((np.ones(len(rows), np.int64), (rows, columns)), (len(axes), unit_count))
        self._factors = np.zeros((len(terms), max((len(widths) for _, widths in terms), default=1)), np.int64)
        first = 1
        for term, (_, widths) in enumerate(terms):
            self._factors[term, : len(widths)] = range(first, first + len(widths))
            first += len(widths)
        self._inputs: np.ndarray = np.where(self.is_flops, self._batch, 1)
        self._full = np.array([count for count, _ in terms], np.int64)
        self._coefficients = self._full // self._widths[self._factors].prod(1)

    def saving(self, removed: np.ndarray) -> Cost:
        """Return the cost that is saved when each axis loses `removed` positions."""
        saved = self._full - self._coefficients * (self._widths - removed)[self._factors].prod(1)
        return Cost(int(saved[self.is_flops].sum()) // self._batch, int(saved[~self.is_flops].sum()))

    def left(self, removed: np.ndarray) -> np.ndarray:
        """Return what is left of each term, for one input. `removed` may have leading axes."""
        values: np.ndarray = self._coefficients * (self._widths - removed)[..., self._factors].prod(-1) / self._inputs
        return values

    def smooth_saving(self, removed: Tensor) -> tuple[Tensor, Tensor]:
        """Return the FLOPs and the parameters of `saving`, with a gradient."""
        widths = (removed.new_tensor(self._widths) - removed)[torch.from_numpy(self._factors)]
        saved = removed.new_tensor(self._full) - removed.new_tensor(self._coefficients) * widths.prod(1)
        flops = int(self.is_flops.sum())
        return saved[:flops].sum() / self._batch, saved[flops:].sum()


def _computed_per_input(graph: Graph) -> set[Node]:
    """Return the nodes that depend on the inputs, or on a tensor that is copied for each, as learned queries are."""
    found, batch = set(graph.fed), shape_of(graph.input)[0]
    for node in graph.nodes:
        is_copied = False
        if operation(node) in ("expand", "repeat"):
            before = (1,) * len(shape_of(node)) + shape_of(node.all_input_nodes[0])
            is_copied = (1, batch) in zip(reversed(before), reversed(shape_of(node)), strict=False)
        if is_copied or found.intersection(node.all_input_nodes):
            found.add(node)
    return found


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    """Units that occur in the same axes. Each is `channels_per_unit` channels, or a multiple, of each of `layers`."""

    layers: tuple[str, ...]
    units: np.ndarray
    channels_per_unit: int

    @property
    def name(self) -> str:
        return self.layers[0]

    def __len__(self) -> int:
        return len(self.units)


@dataclass(frozen=True)
class FrozenChannels:
    """Channels that stay. `flops` is what the model spends on making and reading them."""

    cause: FrozenReason
    layers: tuple[str, ...]
    flops: int

    def describe(self, total: int) -> str:
        culprit = f"`{self.cause.operation}`" + (f" in {self.cause.module}" if self.cause.module else "")
        share = f"{self.flops / max(total, 1):.1%} of the FLOPs"
        return f"{culprit} holds those of {listing(self.layers, 3)} ({share}): {self.cause.reason}."

    def to_dict(self) -> dict[str, Any]:
        return asdict(self.cause) | {"layers": list(self.layers), "flops": self.flops}


class ChannelMap:
    """A model's units and channel groups, and what they cost.

    A cut is a boolean array over units, True for those that stay. `unit_of[id]` is a unit's index.
    """

    def __init__(self, deps: DependencyGraph, cost: Cost) -> None:
        self.deps, self.full_cost = deps, cost
        self.unit_count, self.unit_of = deps.tied_sets()
        self._causes = [cause for _, cause in deps.frozen]
        # For each unit, the number of the first cause that froze it, or -1.
        self._cause_of = np.full(self.unit_count, -1)
        for number, (ids, _) in reversed(list(enumerate(deps.frozen))):
            self._cause_of[self.unit_of[ids[ids != FIXED]]] = number
        self.groups = self._find_groups()
        self.terms = CostTerms(deps, self.unit_of, self.unit_count)
        # (axes, groups): the positions that an axis loses with one unit of a group.
        members = [sparse.csc_matrix((self.terms.occurrences.shape[0], 0), dtype=np.int64)]
        self.per_unit = sparse.hstack(members + [self.terms.occurrences[:, [g.units[0]]] for g in self.groups]).tocsr()
        self.sizes = np.array([len(group) for group in self.groups], np.int64)

    def everything(self) -> np.ndarray:
        return np.ones(self.unit_count, bool)

    def kept(self, ids: Ids, cut: np.ndarray) -> np.ndarray:
        """Return a mask of the positions of an axis that stay."""
        positions: np.ndarray = cut[self.unit_of[ids]]
        return positions

    def readers(self, group: ChannelGroup) -> list[Consumer]:
        """Return the layers that sum over the group's channels with a parameter, in the graph's order."""
        parameters = self.deps.graph.parameters
        return [each for each, units in self._read_units if each.weight in parameters and group.units[0] in units]

    def consumers(self) -> list[Consumer]:
        """Return the operations that sum over the channels of some group.

        Attention also sums over positions, which are not channels: their number changes from batch to batch.
        """
        grouped = {int(group.units[0]) for group in self.groups}
        return [consumer for consumer, units in self._read_units if units & grouped]

    @cached_property
    def _read_units(self) -> list[tuple[Consumer, set[int]]]:
        return [
            (consumer, set(self.unit_of[self.deps.ids(consumer.source, consumer.axis)].tolist()))
            for consumer in self.deps.consumers
            if consumer.source in self.deps.graph.fed
        ]

    def cost(self, counts: Sequence[int] | np.ndarray) -> Cost:
        """Return the model's cost with `counts[g]` units left in group g."""
        return self.full_cost - self.terms.saving(self.per_unit @ (self.sizes - np.asarray(counts)))

    def expected_cost(self, counts: Tensor) -> dict[str, Tensor]:
        """Return the FLOPs and the parameters as `cost` does, but for fractional counts and with a gradient."""
        removed = counts.new_tensor(self.per_unit.toarray()) @ (counts.new_tensor(self.sizes) - counts)
        flops, params = self.terms.smooth_saving(removed)
        return {"flops": self.full_cost.flops - flops, "params": self.full_cost.params - params}

    def projections(self) -> list[tuple[int, int]]:
        """Return the numbers of the groups at the two ends of each residual shortcut that is a layer."""
        number = {unit: i for i, group in enumerate(self.groups) for unit in group.units.tolist()}
        pairs = []
        for consumer in self.deps.consumers:
            after = next(iter(consumer.node.users), consumer.node)
            after = next(iter(after.users), after) if operation(after) == "batch_norm" else after
            if consumer.weight and len(consumer.source.users) > 1 and operation(after) == "add":
                ends = [int(self.unit_of[self.deps.ids(n, consumer.axis)[0]]) for n in (consumer.source, consumer.node)]
                if all(end in number for end in ends) and number[ends[0]] != number[ends[1]]:
                    pairs.append((number[ends[0]], number[ends[1]]))
        return pairs

    def held(self) -> list[FrozenChannels]:
        """Return the frozen channels by cause."""
        layers: dict[FrozenReason, dict[str, None]] = defaultdict(dict)
        for ids, layer in self.deps.producers:
            for number in np.unique(self._cause_of[self.unit_of[ids[ids != FIXED]]]):
                if number >= 0:
                    layers[self._causes[number]][layer] = None
        found = []
        for cause, names in layers.items():
            numbers = [number for number, other in enumerate(self._causes) if other == cause]
            found.append(FrozenChannels(cause, tuple(names), self.flops_of(np.isin(self._cause_of, numbers))))
        return found

    def flops_of(self, units: np.ndarray) -> int:
        """Return the FLOPs that cutting all these units would save."""
        chosen = np.zeros(self.unit_count, np.int64)
        chosen[units] = 1
        chosen[self.unit_of[FIXED]] = 0
        return self.terms.saving(self.terms.occurrences @ chosen).flops

    def _find_groups(self) -> list[ChannelGroup]:
        # Each axis adds its own random number to a unit's signature, once for each occurrence.
        generator = np.random.default_rng(0)
        signatures = np.zeros(self.unit_count, np.uint64)
        layouts = [a for each in self.deps.layouts.values() for a in (each if isinstance(each, list) else [each])]
        for ids in {id(ids): ids for axes in layouts for ids in axes.values()}.values():
            np.add.at(signatures, self.unit_of[ids], generator.integers(2**64, dtype=np.uint64))
        free = self._cause_of < 0
        free[self.unit_of[FIXED]] = False
        found: dict[int, tuple[np.ndarray, dict[str, int]]] = {}
        for ids, layer in self.deps.producers:
            units = self.unit_of[ids][free[self.unit_of[ids]]]
            for signature in dict.fromkeys(signatures[units].tolist()):
                rows = units[signatures[units] == signature]
                members, layers = found.setdefault(signature, (rows[np.sort(np.unique(rows, True)[1])], {}))
                layers[layer] = len(rows) // len(members)
        groups = []
        for members, layers in found.values():
            if len(members) > 1:
                groups.append(ChannelGroup(tuple(layers), members, math.gcd(*layers.values())))
            else:
                self._cause_of[members] = len(self._causes)
                self._causes.append(self.blame(members, INSEPARABLE, next(iter(layers))))
        return groups

    def blame(self, units: np.ndarray, reason: str, place: str) -> FrozenReason:
        """Attribute a failure to an ambiguous size that these units pass, in the module `place` if there is one."""
        touched = [g.node for g in self.deps.guesses if np.isin(self.unit_of[g.ids], units).any()]
        causes = [FrozenReason.at(node, reason) for node in touched]
        near = [cause for cause in causes if cause.module == place]
        return next(iter(near or causes), FrozenReason("forward", place, reason))
