"""One allocation over a decoder's layers, MLP units, heads, hidden size and vocabulary, and their prices."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from statistics import median

import numpy as np
import torch
from torch import Tensor

from prunelab.artifact.quantization import NumberFormat
from prunelab.language.problem import TextProblem
from prunelab.language.refitting import Plan
from prunelab.language.sensitivity import Step, divergences, without_each
from prunelab.language.shapes import Sizes
from prunelab.language.surgeon import Regression
from prunelab.language.vocabulary import losses_of
from prunelab.methods import Budget
from prunelab.methods.auto.analysis import AutoOptions
from prunelab.structure.cost import Cost
from prunelab.structure.decoder import matrix_of
from prunelab.support.console import progress

# The tokens on which widths are priced; those on which each layer is skipped, and of them the positions compared.
PRICING_TOKENS, SKIPPING_TOKENS, SKIPPING_POSITIONS = 4096, 1024, 192
# llama.cpp rounds a row in blocks of so many weights. A row that they do not divide gets a larger type.
BLOCK, LARGE_BLOCK = 32, 256
# A narrower size keeps to no multiple, unless it is to be quantised.
NARROW = 256
# The readers estimate a missing channel from the others, which leaves about this share of its loss.
CHANNEL_DISCOUNT = 0.5
# The hidden size has at most so many levels, and keeps at least half of its channels.
HIDDEN_LEVELS = 16


@dataclass(frozen=True)
class Prices:
    """What each cut adds to the KL divergence, by layer. A curve's place is the number of units that are dropped."""

    layers: Tensor  # (layers,)
    mlp: Tensor  # (layers, units + 1)
    groups: Tensor  # (layers, groups + 1)
    queries: Tensor  # (layers, queries + 1), for so many fewer in every group
    channels: Tensor  # (hidden,), each channel's own for all layers
    vocabularies: Tensor  # (levels,), for the problem's smaller ones


def prices_of(problem: TextProblem) -> Prices:
    """Measure the loss of skipping each layer, and estimate that of each width from the Hessians, on the same scale."""
    shapes, decoder = problem.shapes, problem.shapes.decoder
    numbers = list(range(shapes.depth))
    whole, without, _ = without_each(decoder, problem.batches(SKIPPING_TOKENS), numbers, numbers, SKIPPING_POSITIONS)
    skipping = torch.tensor(divergences(decoder, whole, list(without.values())), dtype=torch.float64)

    mlp, groups, queries, channels = (torch.stack(each) for each in zip(*_estimates(problem), strict=True))
    # A layer without any units and heads is one that is skipped.
    scale = median((skipping / (mlp[:, -1] + groups[:, -1]).clamp(min=1e-30)).tolist())
    channels = CHANNEL_DISCOUNT * channels.sum(0)
    vocabularies = losses_of(problem.vocabularies, shapes, problem.val)
    return Prices(skipping, scale * mlp, scale * groups, scale * queries, scale * channels, vocabularies)


def _estimates(problem: TextProblem) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Yield each layer's curves for units, groups and queries, and what it loses with each channel."""
    shapes, decoder, own = problem.shapes, problem.shapes.decoder, problem.shapes.sizes
    batches = problem.batches(PRICING_TOKENS)
    streams, calls = map(list, zip(*(decoder.start(batch.ids) for batch in batches), strict=True))
    heads = torch.arange(own.heads).view(own.groups, own.queries)

    def curve(costs: list[float]) -> Tensor:
        return torch.tensor([0.0, *costs], dtype=torch.float64).cumsum(0)

    for number, layer in progress(enumerate(decoder.layers), "Pricing widths", shapes.depth):
        writers = [layer.get_submodule(branch.writer) for branch in decoder.branches]
        inputs: list[Tensor] = []
        with (
            writers[0].register_forward_pre_hook(lambda _, given: inputs.append(given[0])),  # noqa: B023
            writers[1].register_forward_pre_hook(lambda _, given: inputs.append(given[0])),  # noqa: B023
        ):
            steps = [Step.of(decoder, layer, each[number], stream) for each, stream in zip(calls, streams, strict=True)]
        streams, regressions, channels = [step.after for step in steps], [], torch.zeros(own.hidden)
        for branch, sensitivity in enumerate(problem.sensitivities[number]):
            rows = []
            for batch, step, given in zip(batches, steps, inputs[branch::2], strict=True):
                weights = sensitivity.weights(batch, step.energy(decoder, branch))
                rows.append((given.view(*batch.ids.shape, -1)[batch.real], None, weights))
                energies = weights @ step.written(branch)[batch.real].float().square()
                channels += (energies * sensitivity.root.square().sum(0)).cpu()
            regressions.append((Regression(matrix_of(writers[branch]), rows), sensitivity.root))
        (attention, root), (mlp, mlp_root) = regressions
        by_group = attention.surgeon(root).drop_sets(list(map(shapes.columns_of, heads)), own.groups)
        surgeon = attention.surgeon(root)
        # (groups, queries - 1)
        by_query = [
            [cost for _, cost in surgeon.drop_sets(list(map(shapes.columns_of, group[:, None])), own.queries - 1)]
            for group in heads
        ]
        units = curve(mlp.surgeon(mlp_root).drop_units(own.mlp))
        yield units, curve([cost for _, cost in by_group]), curve(np.sum(by_query, 0).tolist()), channels.double()


class Planner:
    """The plans that a problem's model can be cut to. It prices them only once a plan is asked for."""

    def __init__(self, problem: TextProblem, options: AutoOptions) -> None:
        self._problem, self._options, self._shapes = problem, options, problem.shapes
        self._can_build = cache(problem.shapes.can_build)
        self._vocabularies = [problem.shapes.vocabulary, *map(len, problem.vocabularies)]

    @cached_property
    def smallest(self) -> Cost:
        """The cost of the smallest plan."""
        levels = (replace(each, mlp=self._mlp_levels[0]) for each in self._outer_levels)
        costs = {each: self._shapes.cost(each, self._depths[-1], self._vocabularies[-1]) for each in levels}
        return next(costs[each] for each in sorted(costs, key=lambda each: costs[each].params) if self._builds(each))

    def require_reachable(self, budget: Budget) -> None:
        why = [f"{kind}: {reason}" for kind, reason in self._shapes.held.items()]
        reason = "the embeddings stay, and each width keeps a share of its units (option min_width)."
        reason += f" These stay whole: {'; '.join(why)}." if why else ""
        if not self._options.vocabulary:
            reason += " The option vocabulary makes the embeddings smaller."
        budget.require_reachable(self.smallest, reason)

    def best(self, budget: Budget, discount: float, narrows_stream: bool | None = None) -> tuple[Plan, float] | None:
        """Return the plan of least loss within the budget, with that loss. A skipped layer's counts `discount` times.

        With `narrows_stream`, only plans that do so are considered, or only those that do not.
        """
        own, found = self._shapes.sizes, []
        outers = [each for each in self._outer_levels if narrows_stream in (None, each.hidden < own.hidden)]
        for vocabulary, depth, outer in product(self._vocabularies, self._depths, outers):
            sizes = self._widest(budget, outer, depth, vocabulary)
            if sizes:
                layers = self._by_depth[depth]
                loss = self._loss(layers, sizes, discount) + self.loss_of_tokens(vocabulary)
                found.append((loss, layers, sizes, vocabulary))
        for loss, layers, sizes, vocabulary in sorted(found, key=lambda each: each[0]):
            if self._builds(sizes):
                channels = self.prices.channels.topk(sizes.hidden).indices.sort().values
                return Plan(layers, sizes, tuple(channels.tolist()), vocabulary), loss
        return None

    def loss_of_tokens(self, vocabulary: int) -> float:
        """Return what keeping only so many tokens adds to the divergence."""
        level = self._vocabularies.index(vocabulary)
        return float(self.prices.vocabularies[level - 1]) if level else 0.0

    @cached_property
    def prices(self) -> Prices:
        problem = self._problem
        with problem.inference():
            stored = problem.trainer.journal.once("Pricing", lambda: vars(prices_of(problem)))
        return Prices(**{name: each.cpu() for name, each in stored.items()})

    def _builds(self, sizes: Sizes) -> bool:
        outer = replace(sizes, mlp=self._shapes.sizes.mlp)
        return outer == self._shapes.sizes or self._can_build(outer)

    def _widest(self, budget: Budget, outer: Sizes, depth: int, vocabulary: int) -> Sizes | None:
        def is_over(units: int) -> bool:
            return not budget.allows(self._shapes.cost(replace(outer, mlp=units), depth, vocabulary))

        count = bisect_right(self._mlp_levels, False, key=is_over)
        return replace(outer, mlp=self._mlp_levels[count - 1]) if count else None

    def _loss(self, layers: tuple[int, ...], sizes: Sizes, discount: float) -> float:
        prices, own, kept = self.prices, self._shapes.sizes, list(layers)
        widths = prices.mlp[kept, own.mlp - sizes.mlp] + prices.groups[kept, own.groups - sizes.groups]
        widths += prices.queries[kept, own.queries - sizes.queries] * sizes.groups / own.groups
        channels = prices.channels.sort().values[: own.hidden - sizes.hidden]
        return float(discount * (prices.layers.sum() - prices.layers[kept].sum()) + widths.sum() + channels.sum())

    @cached_property
    def _by_depth(self) -> dict[int, tuple[int, ...]]:
        return self._choices(self.prices.layers.tolist())

    def _choices(self, worth: list[float]) -> dict[int, tuple[int, ...]]:
        """Return, for each depth that is possible, the layers of most worth.

        Their kinds of attention follow the original's pattern, since llama.cpp knows a family's only by that.
        """
        types, removable = self._shapes.layer_types, self._problem.removable if self._options.depth else []
        best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, ())}
        for number, kind in enumerate(types):
            longer = {n + 1: (total + worth[number], (*kept, number)) for n, (total, kept) in best.items()}
            longer = {depth: each for depth, each in longer.items() if types[depth - 1] == kind}
            shorter = best if number in removable else {}
            best = {n: max(each[n] for each in (shorter, longer) if n in each) for n in shorter.keys() | longer.keys()}
        return {depth: kept for depth, (_, kept) in best.items() if depth}

    @cached_property
    def _depths(self) -> list[int]:
        return sorted(self._choices([0.0] * self._shapes.depth), reverse=True)

    def _multiple(self, size: int) -> int:
        """Return what a cut size must be a multiple of, for the number format and for speed."""
        problem = self._problem
        blocks = [LARGE_BLOCK, BLOCK] if problem.precision is NumberFormat.Q4_K_M else [BLOCK]
        block = next((each for each in blocks if size % each == 0), 1)
        if problem.precision.is_quantised:
            return int(np.lcm(block, problem.round_to or 1))
        return problem.round_to or (block if size >= NARROW else 1)

    def _may_cut(self, kind: str, branch: int | None) -> bool:
        decoder, protected = self._shapes.decoder, self._problem.protected
        if branch is None:
            return kind not in self._shapes.held and not protected
        names = [*decoder.branches[branch].readers, decoder.branches[branch].writer]
        modules = (layer.get_submodule(name) for layer in decoder.layers for name in names)
        return kind not in self._shapes.held and protected.isdisjoint(modules)

    @cached_property
    def _mlp_levels(self) -> list[int]:
        """The widths that the MLP may keep, from the smallest."""
        size = self._shapes.sizes.mlp
        step = self._multiple(size)
        levels = range(step, size, step) if self._may_cut("mlp", 1) else ()
        return [*(each for each in levels if each >= self._options.min_width * size), size]

    @cached_property
    def _outer_levels(self) -> list[Sizes]:
        """The hidden sizes and heads that may be kept together, each with the whole MLP."""
        own, least = self._shapes.sizes, self._options.min_width
        hidden, heads = [own.hidden], [(own.groups, own.queries)]
        if self._may_cut("hidden", None):
            step = self._multiple(own.hidden)
            step *= max(own.hidden // (2 * HIDDEN_LEVELS * step), 1)
            hidden += [each for each in range(step, own.hidden, step) if each >= max(least, 0.5) * own.hidden]
        if self._may_cut("heads", 0):
            head_size = self._shapes.head_size
            step = self._multiple(own.heads * head_size)
            counts = product(range(1, own.groups + 1), range(1, own.queries + 1))
            heads += [
                (g, q) for g, q in counts if least * own.heads <= g * q < own.heads and g * q * head_size % step == 0
            ]
        return [Sizes(each, own.mlp, *counts) for each, counts in product(hidden, heads)]
