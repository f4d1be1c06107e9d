"""A model's possible cuts (blocks, channels and inputs), each with its loss and its saving."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.console import progress
from prunelab.methods.auto.allocation import Choices, Plan
from prunelab.methods.auto.calibration import Calibration
from prunelab.methods.auto.curves import Curve, Reader, curve_of
from prunelab.methods.auto.survey import survey
from prunelab.methods.job import Job
from prunelab.methods.width.allocation import Allocation
from prunelab.structure.blocks import Block, find_blocks
from prunelab.structure.channels.engine import ChannelEngine
from prunelab.structure.channels.groups import ChannelGroup
from prunelab.structure.edits import Edit, KeepInputs, Selection
from prunelab.structure.graph import ExportError, capture, operation, shape_of
from prunelab.structure.plain_chain import NO_EFFECT, RESHAPES
from prunelab.structure.protection import protected_modules
from prunelab.structure.running import inside, runs
from prunelab.structure.sites import Site, find_sites
from prunelab.structure.tensors import sharing_copy
from prunelab.training.journal import State

# ONNX Runtime spends about this many FLOPs' time on each layer, whatever its size.
LAYER_OVERHEAD = 1e5
# A site with longer rows has a covariance too large to keep. It is priced without it, and not refitted.
MOST_COLUMNS = 8192
# The repair makes up for about half of the constant that a removed block added.
BLOCK_CONSTANT = 0.5


class Pricing:
    """Of `model`, which must stay as it is. Finding the cuts is quick; their losses are measured when first needed."""

    def __init__(
        self, model: nn.Module, job: Job, calibration: Calibration, min_width: float, inputs: bool, depth: bool = True
    ) -> None:
        self.model, self.calibration, self._min_width = model, calibration, min_width
        self.journal = job.trainer.journal
        block_map = find_blocks(model, job.example)
        if block_map.graph is None:
            raise ExportError(f"{block_map.export_error} auto needs that graph; consensus does not.")
        self.engine = ChannelEngine(model, job.example, job.protect, graph=block_map.graph)
        self.map, self._graph = self.engine.map, block_map.graph
        protected = protected_modules(model, job.protect)
        # Of the budget, only `width` bears on the counts that a group may have.
        self._widths = replace(job.budget, limits=tuple(limit for limit in job.budget.limits if limit.kind == "width"))
        self._sites = {s.owner: s for s in find_sites(self._graph) if s.weight[0].numel() <= MOST_COLUMNS}
        self.blocks = [
            block
            for block in block_map.blocks
            if depth
            and not any(protected.intersection(module.modules()) for module in block.modules)
            and self._ends(block)
        ]
        self._stages = [
            (
                np.array([self.blocks.index(b) for b in stage.blocks if b in self.blocks], int),
                len(stage.blocks) + stage.fixed - 1,
            )
            for stage in block_map.stages
        ]
        first = self._first_layer() if inputs else None
        self._names = {module: name for name, module in model.named_modules()}
        self._first = (
            first if first and first.owner[0] not in protected and self._takes_a_selection(first, job) else None
        )
        places = self.map.terms.places
        self._in_block = np.array(
            [[self._holds(block, place) for place in places] for block in self.blocks], float
        ).reshape(-1, len(places))
        within = [
            [all(self._holds(block, layer) for layer in g.layers) for g in self.map.groups]
            + [False] * bool(self._first)
            for block in self.blocks
        ]
        self._within = np.array(within, bool).reshape(len(self.blocks), len(self.map.groups) + bool(self._first))
        name = self._names[self._first.owner[0]] if self._first else None
        self._reads_inputs = np.array([place in (name, f"{name}.weight") for place in places])
        self._per_unit, self._full = (
            self.map.per_unit.toarray().T,
            self.map.terms.left(np.zeros(self.map.per_unit.shape[0])),
        )
        self.curves: list[Curve] = []
        self._block_losses = np.zeros(len(self.blocks))

    def choices(self, round_to: int, healing: float = 0.0) -> Choices:
        """The inputs, if they can be cut, are a last group. Before `measure`, all losses are zero.

        Each layer after a cut is taken to make up for the share `healing` of its loss.
        """
        levels = list(
            map(np.array, Allocation(self.map, self._widths, round_to, self._min_width, self.engine.frozen).levels())
        )
        if self._first:
            levels.append(np.arange(self._first.weight.shape[1], 0, -1))
        losses = [curve.losses[::-1] for curve in self.curves] or [np.zeros(each[0] + 1) for each in levels]
        names = [self._names[module] for module, _ in self._sites]

        def unhealed(cut: Iterable[bool]) -> float:
            last = max((place for place, is_cut in enumerate(cut, 1) if is_cut), default=len(names))
            return (1 - healing) ** (len(names) - last)

        for number, group in enumerate(self.map.groups):
            losses[number] = losses[number] * unhealed(name in group.layers for name in names)
        blocks = self._block_losses * [unhealed(self._holds(block, name) for name in names) for block in self.blocks]
        return Choices(losses, levels, blocks, self._within, self._stages, self.sizes)

    def sizes(self, counts: np.ndarray, gone: np.ndarray) -> dict[str, np.ndarray]:
        """`latency` is a stand-in for time, in FLOPs."""
        terms, full = self.map.terms, self.map.full_cost
        left = terms.left((self.map.sizes - counts[..., : len(self.map.groups)]) @ self._per_unit)
        if self._first:
            left = left * np.where(self._reads_inputs, counts[..., -1:] / self._first.weight.shape[1], 1)
        left = left * (gone @ self._in_block == 0)
        saved = self._full - left
        flops = full.flops - saved[..., terms.is_flops].sum(-1)
        layers = (left[..., terms.is_flops] > 0).sum(-1)
        params = full.params - saved[..., ~terms.is_flops].sum(-1)
        return {"flops": flops, "params": params, "latency": flops + LAYER_OVERHEAD * layers}

    def measure(self) -> None:
        if self.curves or self._block_losses.any():
            return
        self.graph = capture(self.model, next(iter(self.calibration)))
        found = self.journal.once("Pricing", self._measured)
        self.curves = [Curve(order.cpu().numpy(), losses.cpu().numpy()) for order, losses in found["curves"]]
        self._block_losses = np.array(found["blocks"], float)
        self.sampled = {(self.model.get_submodule(name), key): each for (name, key), each in found["sampled"].items()}

    def _measured(self) -> State:
        ledger, graph = self.map.ledger, self.graph
        batched = dict(zip([self._graph.input, *self._graph.nodes], [graph.input, *graph.nodes], strict=False))
        sites = {site.owner: site for site in find_sites(graph) if site.owner in self._sites}
        site_of = {site.node: sites[owner] for owner, site in self._sites.items() if owner in sites}
        others = [each for each in ledger.consumers if each.node not in site_of and each.source in self._graph.fed]
        found = survey(
            graph, list(sites.values()), {(batched[each.source], each.axis) for each in others}, self.calibration
        )
        sampled = {(self._names[site.owner[0]], site.owner[1]): each.sampled for site, each in found.moments.items()}

        @cache
        def reader(site: Site) -> Reader:
            return Reader.of(site, found.moments.pop(site))

        seen = set(found.moments)
        plain = np.zeros(self.map.unit_count)
        for each in others:
            if (losses := found.plain.get((batched[each.source], each.axis))) is not None:
                np.add.at(plain, self.map.unit_of[ledger.ids(each.source, each.axis)], losses.cpu().numpy())
        curves, blocks = [], []
        for group in progress(self.map.groups, "Pricing", len(self.map.groups)):
            readers = [(reader(site), columns) for site, columns in self._readers(group, site_of) if site in seen]
            curves.append(curve_of(readers, torch.from_numpy(plain[group.units])))
        if self._first:
            count = self._first.weight.shape[1]
            curves.append(
                curve_of(
                    [(reader(site_of[self._first.node]), torch.arange(count)[:, None])], torch.zeros(count).double()
                )
            )
        for block in self.blocks:
            ends = [reader(site_of[end.node]) for end in self._ends(block) if site_of.get(end.node) in seen]
            blocks.append(sum(end.variation + BLOCK_CONSTANT * end.constant for end in ends))
        tensors = [(torch.from_numpy(curve.order), torch.from_numpy(curve.losses)) for curve in curves]
        return {"curves": tensors, "blocks": blocks, "sampled": sampled}

    def edits(self, plan: Plan) -> list[Edit] | None:
        """None if a group failed its check. It is frozen then, and the plan must be made again."""
        cut, frozen = self.map.everything(), len(self.engine.frozen)
        orders = [curve.order for curve in self.curves] or [np.arange(levels[0]) for levels in self.choices(1).levels]
        alive = ~self._within[plan.gone].any(0)
        for group, order, count, lives in zip(self.map.groups, orders, plan.counts, alive, strict=False):
            cut[group.units[order[: (len(group) - count) * lives]]] = False
        _, narrowing = self.engine.checked(lambda: cut if len(self.engine.frozen) == frozen else self.map.everything())
        if len(self.engine.frozen) > frozen:
            return None
        edits: list[Edit] = [narrowing] * bool(narrowing.selections)
        if self._first and plan.counts[-1] < len(orders[-1]):
            kept = np.isin(np.arange(len(orders[-1])), orders[-1][-plan.counts[-1] :])
            edits.append(KeepInputs(layer=self._names[self._first.owner[0]], inputs=Selection.of(kept, [])))
        # From the last block, since deleting one renumbers those after it.
        return edits + [self.blocks[number].removal(self.model) for number in plan.gone.nonzero()[0][::-1]]

    def record(self, plan: Plan) -> dict[str, Any]:
        """For the result's details, in the form that the other methods have."""
        counts = plan.counts * ~self._within[plan.gone].any(0)
        return {
            "rounds": [{"removed": self.blocks[number].name} for number in plan.gone.nonzero()[0]],
            "groups": [
                {"name": g.name, "units": len(g), "kept": int(n)} for g, n in zip(self.map.groups, counts, strict=False)
            ],
            "held": [each.to_dict() for each in self.engine.held()],
        }

    def shaped(self, edits: list[Edit]) -> nn.Module:
        """The model after the edits, without repair. It shares tensors with `model`."""
        model = sharing_copy(self.model)
        for edit in edits:
            model = edit.apply(model)
        return model

    def _holds(self, block: Block, name: str) -> bool:
        return any(inside(name, self._names[module]) for module in block.modules)

    def _ends(self, block: Block) -> list[Site]:
        """The sites whose outputs the block adds to its input: those after which no other comes before a sum."""
        nodes = block.span.nodes if block.span else frozenset()
        by_node = {site.node: site for site in self._sites.values() if site.node in nodes}
        ends = []
        for site in by_node.values():
            node = site.node
            while (
                node in nodes and operation(node) != "add" and node.users and (node is site.node or node not in by_node)
            ):
                node = list(node.users)[-1]
            if operation(node) == "add":
                ends.append(site)
        return ends

    def _first_layer(self) -> Site | None:
        """The Linear layer that alone reads the flattened input."""
        node = self._graph.input
        while len(node.users) == 1:
            node = next(iter(node.users))
            if operation(node) not in {*NO_EFFECT, *RESHAPES, "dropout", "index_select", "batch_norm"}:
                site = next((site for site in self._sites.values() if site.node is node), None)
                plain = site and len(shape_of(node)) == 2 and type(site.owner[0]) is nn.Linear
                return site if plain and site and site.owner[0] is not self.model else None
        return None

    def _takes_a_selection(self, first: Site, job: Job) -> bool:
        """The model's own code may look at the layer, as in `x.view(-1, self.fc.in_features)`."""
        everything = Selection.of(np.ones(first.weight.shape[1], bool), [])
        return runs(self.shaped([KeepInputs(layer=self._names[first.owner[0]], inputs=everything)]), job.example)

    def _readers(self, group: ChannelGroup, site_of: dict[torch.fx.Node, Site]) -> Iterator[tuple[Site, Tensor]]:
        """Each with the columns of its rows that belong to each unit."""
        place = np.full(self.map.unit_count, -1)
        place[group.units] = np.arange(len(group))
        for consumer in self.map.readers(group):
            if site := site_of.get(consumer.node):
                units = place[self.map.unit_of[self.map.ledger.ids(consumer.source, consumer.axis)]]
                by_column = np.tile(units, site.weight[0].numel() // len(units))
                columns = np.argsort(by_column, kind="stable")[(by_column < 0).sum() :]
                yield site, torch.from_numpy(columns.reshape(len(group), -1))
