"""ThiNet (Luo et al. 2017, arXiv:1707.06342).

From input to output, each group loses the channels whose summed contribution to the next layers is least, and
each kept channel's outgoing weights are scaled to make up for them. The ridge term pulls the scales towards 1
rather than 0, so a channel that the samples never activate keeps its weights.
"""

import math

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from prunelab.data import Feed
from prunelab.methods import Candidate, Problem, fine_tune, register
from prunelab.methods.width.narrowing import APPLIES_TO, BUDGETS, Narrowing, OneShotOptions
from prunelab.structure.channels.absorbing import ridge_fit
from prunelab.structure.channels.dependencies import Consumer
from prunelab.structure.channels.groups import ChannelGroup, ChannelMap
from prunelab.structure.graph.capturing import CONVOLUTION_OPS, arguments, capture, operation, shape_of, window_of
from prunelab.structure.graph.program import Program, Step, forked
from prunelab.support import distributed
from prunelab.support.console import progress
from prunelab.support.errors import PrunelabError

OUTPUTS_PER_POSITION = 8

SAMPLED_POSITIONS = 8192


class ThiNetOptions(OneShotOptions):
    samples: int = Field(512, ge=2, description="Training samples, balanced over the classes, to choose on.")
    ridge: float = Field(1e-4, gt=0, description="λ in the fit of the scales, relative to the Gram matrix's diagonal.")


@register("thinet", applies_to=APPLIES_TO, budgets=BUDGETS, options=ThiNetOptions)
def thinet(problem: Problem, options: ThiNetOptions) -> Candidate:
    """Drop the channels that the next layer needs least, and rescale the rest."""
    narrowing = Narrowing(problem, options, thorough=True)
    sweep = CalibrationSweep(narrowing.map, problem.balanced_sample(options.samples))

    def choose() -> np.ndarray:
        sweep.restart()
        cut = narrowing.map.everything()
        counts = dict(zip(narrowing.map.groups, narrowing.counts(), strict=True))
        shrinking = [group for group in sweep.groups if counts[group] < len(group)]
        for group in progress(shrinking, "Choosing channels", len(shrinking)):
            grams = sweep.grams(group)
            total = sum(grams.values(), torch.zeros(len(group), len(group), dtype=torch.float64))
            kept = least_needed_removed(total, len(group) - counts[group])
            cut[group.units] = kept.numpy()
            for weight, gram in grams.items():
                sweep.scale(weight, group, scales(gram, kept, options.ridge))
        return cut

    return fine_tune(problem, narrowing.cut(choose, before=sweep.store))


def least_needed_removed(gram: Tensor, count: int) -> Tensor:
    """Grow the removed set R by the j with the least Gjj + 2 Σ_{t∈R} Gjt. True for the channels that stay."""
    kept = torch.ones(len(gram), dtype=torch.bool)
    growth = gram.diagonal().clone()
    for _ in range(count):
        channel = int(growth.where(kept, torch.inf).argmin())
        kept[channel] = False
        growth += 2 * gram[channel]
    return kept


def scales(gram: Tensor, kept: Tensor, ridge: float) -> Tensor:
    """Return s = 1 + (G_SS + λI)⁻¹ G_SR 1 for the kept channels S, and 0 for the removed ones R."""
    found = torch.zeros(len(gram), dtype=gram.dtype)
    found[kept] = 1 + ridge_fit(gram[kept][:, kept], gram[kept][:, ~kept].sum(1), ridge)
    return found


def contribution_gram(consumer: Consumer, inputs: Tensor, weight: Tensor, positions: int) -> Tensor:
    """Return XᵀX, where X[r, j] is channel j's term in output r; in float64 on the CPU.

    For Linear layers and 1 x 1 convolutions that is (HᵀH) ⊙ (WᵀW) over all outputs. For larger kernels it is
    estimated from outputs at `positions` random places in each sample. A transposed convolution's taps count
    as separate outputs, which is exact where they do not overlap.
    """
    groups = arguments(consumer.node).get("groups", 1)
    if operation(consumer.node) in CONVOLUTION_OPS and weight[0, 0].numel() > 1:
        return _sampled(consumer, inputs, _dense(weight.flatten(2), groups), weight.shape[2:], positions)
    rows = inputs.movedim(consumer.axis, -1).reshape(len(inputs), -1, inputs.shape[consumer.axis])
    weighting = rows.shape[1] / min(rows.shape[1], positions)
    if rows.shape[1] > positions:
        rows = rows[:, torch.randperm(rows.shape[1])[:positions]]
    rows = rows.reshape(-1, rows.shape[-1]).cpu().double()
    parts = weight.chunk(groups)
    matrix = torch.block_diag(*(part.movedim(consumer.weight_axis, -1).flatten(0, -2) for part in parts)).cpu().double()
    return torch.mul(rows.T @ rows, matrix.T @ matrix).mul_(weighting)


def _dense(weight: Tensor, groups: int) -> Tensor:
    """Expand a grouped kernel to (outputs, inputs, taps), with zeros between the groups."""
    return torch.stack([torch.block_diag(*tap.chunk(groups)) for tap in weight.unbind(2)], 2)


def _sampled(consumer: Consumer, inputs: Tensor, weight: Tensor, kernel: torch.Size, positions: int) -> Tensor:
    """Estimate the Gram matrix from random outputs. The input patches are (samples · positions, inputs, taps)."""
    sides = shape_of(consumer.node)[-len(kernel) :]
    windows = inputs if inputs.ndim == len(kernel) + 2 else inputs[None]
    for axis, (stride, dilation, total) in enumerate(window_of(consumer.node, kernel)):
        span = dilation * (kernel[axis] - 1) + 1
        amounts = [0, 0] * (windows.ndim - axis - 3) + [total // 2, total - total // 2]
        windows = pad(windows, amounts).unfold(2 + axis, span, stride)[..., ::dilation]
    count = len(windows) * positions
    places = [torch.randint(side, (count,)) for side in sides]
    patches = windows.movedim(1, 1 + len(kernel))[(torch.arange(count) % len(windows), *places)].flatten(2)
    outputs = torch.randint(len(weight), (OUTPUTS_PER_POSITION, count))
    terms = torch.cat([(patches * weight[chosen]).sum(2) for chosen in outputs]).cpu().double()
    return terms.T @ terms * (len(windows) * torch.Size(sides).numel() * len(weight) / len(terms))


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
                ahead = forked(values) if len(readers) > 1 else values
                done = first
                for reader, name in zip(readers, names, strict=True):
                    self._program.run(ahead, self._state, done, self._position(reader))
                    done = self._position(reader)
                    gram = contribution_gram(reader, ahead[self._batched[reader.source]], self._weight(name), positions)
                    found[name] += self._by_unit(gram, self._deps.ids(reader.source, reader.axis), group)
        self._done = first
        found = {name: distributed.all_reduce(gram) for name, gram in found.items()}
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
