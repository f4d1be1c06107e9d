"""Walk a model from input to output on calibration data, while the weights ahead are refitted."""

import math

import numpy as np
import torch
from torch import Tensor

from prunelab import distributed
from prunelab.data import Feed
from prunelab.errors import PrunelabError
from prunelab.methods.width.thinet.contributions import contribution_gram
from prunelab.structure.channels.dependencies import Consumer
from prunelab.structure.channels.groups import ChannelGroup, ChannelMap
from prunelab.structure.graph.capturing import capture
from prunelab.structure.graph.program import Program, Step, forked

SAMPLED_POSITIONS = 8192


class CalibrationSweep:
    """A forward pass over the calibration data that pauses at each of `groups`, which must be visited in order.

    The activations before the current group's first reader are kept, so the whole walk costs little more than one
    forward pass. The model's own weights change only in `store`.
    """

    def __init__(self, channel_map: ChannelMap, feed: Feed) -> None:
        self._map, self._deps = channel_map, channel_map.deps
        size = max(2, min(feed.inference_batch(), len(feed)))
        # A graph has one batch size, so a short last batch is filled up from the start.
        starts = range(0, len(feed), size)
        self._batches = [feed.take(torch.arange(start, start + size) % len(feed))[0] for start in starts]
        self._graph = capture(self._deps.graph.model, self._batches[0])
        if [node.target for node in self._graph.nodes] != [node.target for node in self._deps.graph.nodes]:
            raise PrunelabError("The model's operations depend on the batch size, so it cannot be calibrated.")
        self._batched = dict(zip(self._deps.graph.nodes, self._graph.nodes, strict=True))
        self._batched[self._deps.graph.input] = self._graph.input
        self._readers = {group: channel_map.readers(group) for group in channel_map.groups}
        self._program = Program(map(Step.of, self._graph.nodes), [])
        self.groups = sorted(channel_map.groups, key=lambda g: min(map(self._position, self._readers[g]), default=0))
        self.restart()

    def restart(self) -> None:
        self._state = self._graph.state()
        own = distributed.share_of(range(len(self._batches)))
        self._values = {number: {self._graph.input: self._batches[number].clone()} for number in own}
        self._done = 0
        self._refitted: dict[str, Tensor] = {}

    def grams(self, group: ChannelGroup) -> dict[str, Tensor]:
        """Return the Gram matrix of the units' contributions, by the name of each weight that reads the group."""
        readers = self._readers[group]
        if not readers:
            return {}
        names = [self._deps.graph.names[reader.weight] for reader in readers]  # type: ignore[index]
        found = {name: torch.zeros(len(group), len(group), dtype=torch.float64) for name in names}
        first = self._position(readers[0])
        positions = math.ceil(SAMPLED_POSITIONS / sum(map(len, self._batches)))
        with distributed.seeded_share(len(self._batches), salt=first) as numbers:
            for values in map(self._values.__getitem__, numbers):
                self._program.run(values, self._state, self._done, first)
                ahead, done = (forked(values) if len(readers) > 1 else values), first
                for reader, name in zip(readers, names, strict=True):
                    self._program.run(ahead, self._state, done, done := self._position(reader))
                    gram = contribution_gram(reader, ahead[self._batched[reader.source]], self._weight(name), positions)
                    found[name] += self._by_unit(gram, self._deps.ids(reader.source, reader.axis), group)
        self._done, found = first, {name: distributed.all_reduce(gram) for name, gram in found.items()}
        if not all(gram.isfinite().all() for gram in found.values()):
            raise PrunelabError(f"The outputs of {group.name} are NaN or infinite. Check the normalisation.")
        return found

    def scale(self, name: str, group: ChannelGroup, factors: Tensor) -> None:
        """Multiply the weights by which `name` reads each unit. A factor of 0 masks the unit."""
        reader = next(r for r in self._readers[group] if self._deps.graph.names[r.weight] == name)  # type: ignore[index]
        by_unit = torch.ones(self._map.unit_count, dtype=factors.dtype)
        by_unit[group.units] = factors
        weight = self._weight(name)
        along = by_unit[self._map.unit_of[self._deps.tensors[name][reader.weight_axis]]].to(weight)
        self._refitted[name] = weight * along.view(-1, *[1] * (weight.ndim - reader.weight_axis - 1))
        self._state |= {node: self._refitted[name] for node, other in self._graph.names.items() if other == name}

    @torch.no_grad()
    def store(self) -> None:
        for name, weight in self._refitted.items():
            self._graph.model.get_parameter(name).copy_(weight)

    def _position(self, reader: Consumer) -> int:
        return self._program.position[self._batched[reader.node]]

    def _weight(self, name: str) -> Tensor:
        return self._refitted.get(name, self._graph.model.get_parameter(name).detach())

    def _by_unit(self, gram: Tensor, ids: np.ndarray, group: ChannelGroup) -> Tensor:
        """Sum a (channels, channels) matrix into (units, units). Other groups' channels are left out."""
        place = np.full(self._map.unit_count, len(group))
        place[group.units] = np.arange(len(group))
        index, size = torch.from_numpy(place[self._map.unit_of[ids]]), len(group) + 1
        rows = gram.new_zeros(size, len(gram)).index_add_(0, index, gram)
        return gram.new_zeros(size, size).index_add_(1, index, rows)[:-1, :-1]
