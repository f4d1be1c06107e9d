"""All of a model's possible cuts, as one problem for the allocation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.fx import Node

from prunelab.methods import Candidate
from prunelab.methods.auto.allocation import Choices
from prunelab.methods.auto.analysis import Analysis, Widths
from prunelab.methods.auto.curves import LossCurve, Reader
from prunelab.methods.auto.decisions import DECISIONS, Decision, Evidence
from prunelab.repair.calibration import Calibration
from prunelab.repair.least_squares import LowRank
from prunelab.repair.refitting import repair
from prunelab.repair.statistics import collect_statistics
from prunelab.structure.channels.cost_model import Remainder
from prunelab.structure.edits.kinds import Edit, SplitLayer
from prunelab.structure.edits.resizing import Shape
from prunelab.structure.graph.capturing import capture, counterparts
from prunelab.structure.graph.plain_chain import plain_chain
from prunelab.structure.modules.running import inside
from prunelab.support.errors import PrunelabError
from prunelab.support.memory import return_freed_memory
from prunelab.training.journal import Journal, State

Estimators: TypeAlias = Mapping[str, Callable[[Remainder], np.ndarray]]

# Where the trials start, and what holds without them: the logarithm of the factor on the earliest cut's estimate. The
# layers after a cut are refitted, and make up for some of it.
EARLY_PRIOR = -1.0


@dataclass(frozen=True)
class Cut:
    """The changes that make a plan, in order: `edits`, the repair, `splits`, `after_repair`, and a smaller input."""

    edits: list[Edit]
    splits: list[SplitLayer]
    after_repair: list[Edit]
    input_shape: Shape | None

    def __bool__(self) -> bool:
        return bool(self.edits or self.splits or self.after_repair or self.input_shape)


class Cuts:
    """The places of every kind of cut, in one list. Their losses are measured when they are first needed."""

    def __init__(self, analysis: Analysis, calibration: Calibration) -> None:
        self.analysis, self.calibration = analysis, calibration
        self._journal = analysis.problem.trainer.journal
        self._decisions = [kind(analysis) for kind in DECISIONS if kind.keeps_stock or not analysis.stock]
        by_kind = [decision.layers() for decision in self._decisions]
        self._parts = [slice(*ends) for ends in pairwise(accumulate(map(len, by_kind), initial=0))]
        self._layers = [layers for places in by_kind for layers in places]
        self.places = len(self._layers)
        whole = self._levels(Widths())
        if analysis.stock and all(len(levels) == 1 for levels in whole):
            raise PrunelabError(
                f"The configuration of {type(analysis.model).__name__} can express no cut, so `--stock` allows none. "
                "Leave that out, and ship the result as ONNX or as an artifact."
            )
        self._removable = np.array([levels[-1] == 0 for levels in whole], bool)
        self._within = np.zeros((len(whole), len(whole)), bool)
        for place in self._removable.nonzero()[0]:
            holds = partial(_among, modules=self._layers[place])
            self._within[place] = [bool(layers) and all(map(holds, layers)) for layers in self._layers]
            self._within[place, place] = False
        self._earliness = np.array([_earliness(layers, analysis) for layers in self._layers])
        # The estimates hold for a plain chain.
        self.is_chain = plain_chain(analysis.graph) is not None
        self._priors = np.exp(self._earliness * (0 if self.is_chain else EARLY_PRIOR))
        # Until they are measured, units go in their own order and lose nothing.
        self._curves = [LossCurve(np.arange(size), np.zeros(size + 1)) for size in (levels[0] for levels in whole)]
        self.is_measured = False

    def choices(self, widths: Widths, estimators: Estimators) -> Choices:
        analysis = self.analysis
        losses = [curve.losses[::-1] * factor for curve, factor in zip(self._curves, self._priors, strict=True)]

        def sizes(plans: np.ndarray) -> dict[str, np.ndarray]:
            remainder = self.remainder(plans)
            return analysis.costs.sizes(remainder) | {kind: each(remainder) for kind, each in estimators.items()}

        limits = [(places + part.start, most) for each, part in self._each() for places, most in each.limits()]
        ties = [places + part.start for each, part in self._each() for places in each.ties()]
        return Choices(losses, self._levels(widths), self._within, limits, sizes, ties=ties)

    def traits(self) -> np.ndarray:
        """Return, as (places, traits), what may make an estimate wrong: how early the cut is, and each kind of cut."""
        places = np.arange(self.places)
        kinds = [(part.start <= places) & (places < part.stop) for part in self._parts]
        return np.column_stack([self._earliness, *filter(np.any, kinds)])

    def reach(self, widths: Widths) -> Remainder:
        """Return what is left by each plan that cuts one place, and by the one that narrows them all most."""
        levels = self._levels(widths)
        whole = np.array([each[0] for each in levels], int)
        places = np.arange(len(levels))
        plans = [np.where(places == place, level, whole) for place in places for level in levels[place]]
        return self.remainder(np.array([*plans, [each[each > 0][-1] for each in levels]], int))

    def remainder(self, levels: np.ndarray) -> Remainder:
        remainder = self.analysis.costs.whole()
        for decision, part in self._each():
            remainder = decision.leaves(remainder, levels[..., part])
        return remainder

    def measure(self) -> None:
        """Measure the loss curves, and the statistics that the repair needs, unless that is done."""
        if self.is_measured:
            return
        model = self.analysis.model
        self._graph = capture(model, next(iter(self.calibration)))
        self.is_measured = True
        found = self._journal.once("Pricing", self._measured, shared=True)
        return_freed_memory(cycles=True)
        self._curves = [LossCurve(order.cpu().numpy(), losses.cpu().numpy()) for order, losses in found["curves"]]
        self._importance, self._sensitivity = (
            {(model.get_submodule(name), key): each for (name, key), each in found.get(kind, {}).items()}
            for kind in ("importance", "sensitivity")
        )

    def refit(self, cut: Candidate, splits: Sequence[SplitLayer] = (), rough: bool = False) -> None:
        """Repair a cut version of the model in place. The layers of `splits` end with those ranks, not yet split.

        A `rough` repair is only good enough to compare plans, and keeps no checkpoint.
        """
        self.measure()
        low_ranks = {}
        for split in splits:
            owner = cut.model.get_submodule(split.layer), "weight"
            origin = cut.origins[owner]
            sensitivity = self._sensitivity[origin.owner][origin.outputs][:, origin.outputs]
            low_ranks[owner] = LowRank(split.rank, sensitivity)
        calibration, journal = (self.calibration.rough(), Journal()) if rough else (self.calibration, self._journal)
        with torch.no_grad():
            repair(cut.model, self._graph, cut.origins, self._importance, calibration, journal, low_ranks, rough)

    def cut(self, plan: np.ndarray) -> Cut | None:
        """Return what makes the plan, or None if a place failed its check and the plan must be made again."""
        edits: list[Edit] = []
        later: list[Edit] = []
        ranks: dict[str, int] = {}
        shape = None
        alive, remainder = self._alive(plan), self.remainder(plan)
        for decision, part in self._each():
            own = decision.edits(alive[part], self._curves[part])
            if own is None:
                return None
            edits += own
            later += decision.edits_after_repair(alive[part])
            ranks |= decision.ranks(alive[part], remainder)
            shape = decision.input_shape(alive[part]) or shape
        names = self.analysis.names_after(edits) if ranks else {}
        return Cut(edits, [SplitLayer(layer=names[name], rank=rank) for name, rank in ranks.items()], later, shape)

    def record(self, plan: np.ndarray) -> dict[str, Any]:
        """Return entries for the result's details, in the form that the other methods have."""
        return {k: v for decision, part in self._each() for k, v in decision.record(self._alive(plan)[part]).items()}

    def _each(self) -> Iterator[tuple[Decision, slice]]:
        return zip(self._decisions, self._parts, strict=True)

    def _levels(self, widths: Widths) -> list[np.ndarray]:
        return [levels for decision in self._decisions for levels in decision.levels(widths)]

    def _alive(self, plan: np.ndarray) -> np.ndarray:
        """Return the plan's levels, with 0 for each place that goes with another."""
        alive: np.ndarray = plan * (self._removable | ~self._within[plan == 0].any(0))
        return alive

    def _measured(self) -> State:
        analysis, graph, deps = self.analysis, self._graph, self.analysis.map.deps
        # The calibration batches have a graph of their own.
        batched = counterparts(analysis.graph, graph)
        priced = {op.owner for op in analysis.ops.values()}
        # The readers of channels that cannot be refitted.
        others = [consumer for consumer in analysis.map.consumers() if consumer.node not in analysis.ops]
        calibration = self.calibration.for_gradients(analysis.map.full_cost.flops, self.calibration.needed)
        watchers = [watcher for decision in self._decisions for watcher in decision.watchers(batched)]
        unfitted = {(batched[each.source], each.axis) for each in others}
        return_freed_memory(cycles=True)
        found = collect_statistics(graph, priced, unfitted, calibration, analysis.problem.task, watchers)
        return_freed_memory()
        by_owner = {op.owner: op for op in found.moments}
        ops = {node: by_owner[op.owner] for node, op in analysis.ops.items() if op.owner in by_owner}
        importance = {(analysis.names[op.owner[0]], op.owner[1]): each for op, each in found.importance.items()}
        splittable = found.moments.items() if analysis.options.low_rank is not False else ()
        sensitivity = {(analysis.names[op.owner[0]], op.owner[1]): each.sensitivity for op, each in splittable}

        @cache
        def reader(node: Node) -> Reader | None:
            return Reader.of(ops[node], found.moments.pop(ops[node])) if ops.get(node) in found.moments else None

        unit_losses = np.zeros(analysis.map.unit_count)
        for each in others:
            losses = found.plain.get((batched[each.source], each.axis))
            if losses is not None:
                np.add.at(unit_losses, analysis.map.unit_of[deps.ids(each.source, each.axis)], losses.cpu().numpy())
        evidence = Evidence(reader, unit_losses, calibration)
        curves = [curve for decision in self._decisions for curve in decision.curves(evidence)]
        tensors = [(torch.from_numpy(curve.order), torch.from_numpy(curve.losses)) for curve in curves]
        return {"curves": tensors, "importance": importance, "sensitivity": sensitivity}


def _earliness(layers: Sequence[str], analysis: Analysis) -> float:
    """Return where a cut in these layers is, from -1 at the outputs to 1 at the inputs. One of no layers is at 0."""
    if not layers:
        return 0.0
    later = analysis.layers_after(_among(layer, layers) for layer in analysis.layers)
    return 2 * later / max(len(analysis.layers), 1) - 1


def _among(name: str, modules: Sequence[str]) -> bool:
    return any(inside(name, module) for module in modules)
