"""Analyse a model's channels, confirm the groups by trial, and hand out only cuts that passed the check."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from torch import nn
from torch.fx import Node

from prunelab.data.batch import Inputs
from prunelab.structure.channels import axis_rules, layer_rules  # noqa: F401 (rules)
from prunelab.structure.channels.cut_to_edit import edit_for
from prunelab.structure.channels.dependencies import RULES, Axes, DependencyGraph, FrozenReason, Ids, Rule
from prunelab.structure.channels.elementwise_rules import POOLING, elementwise, is_elementwise, pooling
from prunelab.structure.channels.groups import ChannelGroup, ChannelMap, FrozenChannels
from prunelab.structure.channels.layer_rules import unknown_operation
from prunelab.structure.channels.twin import Failure, TwinCheck
from prunelab.structure.cost import measure_cost
from prunelab.structure.edits.kinds import KeepChannels
from prunelab.structure.graph.capturing import Graph, capture, module_of, operation, shape_of
from prunelab.structure.modules.tensors import protected_modules
from prunelab.support.errors import PrunelabError

OUTPUT = FrozenReason("output", "", "they are the model's outputs")


def trace(
    graph: Graph, readings: Mapping[Node, int], protected: Collection[nn.Module], rules: Mapping[str, Rule] = RULES
) -> DependencyGraph:
    """Apply each operation's rule in order. `readings` says how to read each ambiguous size."""
    deps = DependencyGraph(graph, readings)
    for node in graph.nodes:
        layout = _apply_rule(deps, node, rules)
        deps.layouts[node] = list(map(_without_fixed, layout)) if isinstance(layout, list) else _without_fixed(layout)
    deps.frozen[:0] = [(ids, OUTPUT) for node in graph.outputs for ids in deps.of(node).values()]
    for node, (owner, _) in graph.owners.items():
        if owner in protected and node.users:
            cause = FrozenReason("protect", graph.names[node].rpartition(".")[0], "it is protected")
            deps.frozen += [(ids, cause) for ids in deps.of(node).values()]
    _tie_attention_modules(deps)
    return deps


def _apply_rule(deps: DependencyGraph, node: Node, rules: Mapping[str, Rule]) -> Axes | list[Axes]:
    name = operation(node)
    sized_by_data = any(-1 in shape_of(each) for each in (node, *node.all_input_nodes))
    if sized_by_data or (name != "getitem" and not str(node.target).startswith("aten.")):
        return unknown_operation(deps, node)
    if name in rules:
        return rules[name](deps, node)
    match = POOLING.fullmatch(name)
    if match:
        return pooling(deps, node, int(match[1]))
    return (elementwise if is_elementwise(node) else unknown_operation)(deps, node)


def _without_fixed(axes: Axes) -> Axes:
    return {axis: ids for axis, ids in axes.items() if ids.any()}


def _tie_attention_modules(deps: DependencyGraph) -> None:
    """Tie the input, the heads and the output of each nn.MultiheadAttention, which has one `embed_dim` for all."""
    for node in deps.graph.nodes:
        module = deps.module(node) if operation(node) == "linear" else None
        if isinstance(module, nn.MultiheadAttention):
            if not module._qkv_same_embed_dim:
                unknown_operation(deps, node)
                continue
            weight = node.all_input_nodes[1]
            rows = deps.ids(weight, 0).reshape(-1, module.embed_dim)
            width = deps.tie(node, [deps.ids(weight, 1), *rows])
            name = module_of(node)
            deps.attributes |= {(name, key): width for key in ("embed_dim", "kdim", "vdim", "num_heads")}
            deps.attributes |= {(f"{name}.out_proj", key): width for key in ("in_features", "out_features")}


class ChannelEngine:
    """A model's channel groups, and the check that every cut of them must pass.

    `map` has the groups that passed a trial cut, and `frozen` those that failed a real cut afterwards. Without
    `thorough`, the trial is left out if no size is ambiguous: little can then go wrong, and real cuts are checked.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Inputs,
        protect: Sequence[str] = (),
        thorough: bool = True,
        graph: Graph | None = None,
    ) -> None:
        protected = protected_modules(model, protect)
        graph = graph or capture(model, example)
        cost = measure_cost(model, example)
        self._check = TwinCheck(graph, example)
        self.frozen: dict[ChannelGroup, FrozenReason] = {}
        readings: dict[Node, int] = {}
        failed: list[tuple[Ids, FrozenReason]] = []
        while True:
            deps = trace(graph, readings, protected)
            deps.frozen += failed
            self.map = ChannelMap(deps, cost)
            failures = self._failures(self._trial_cut()) if thorough or deps.guesses else {}
            if not failures:
                return
            # For each group that failed, try the next reading of the sizes that it passes, or else freeze it.
            tried = dict(readings)
            for group, failure in failures.items():
                met = [g for g in deps.guesses if np.isin(self.map.unit_of[g.ids], group.units).any()]
                others = [guess.node for guess in met if tried.get(guess.node, 0) + 1 < guess.readings]
                if others:
                    readings |= {node: tried.get(node, 0) + 1 for node in others}
                else:
                    ids = np.isin(self.map.unit_of, group.units).nonzero()[0]
                    failed.append((ids, self.map.blame(group.units, failure.reason, failure.module)))

    def checked(self, choose: Callable[[], np.ndarray]) -> tuple[np.ndarray, KeepChannels]:
        """Ask for a cut until one passes. Groups that fail join `frozen`, which `choose` must leave whole."""
        while True:
            cut = choose()
            failures = self._failures(cut)
            if not failures:
                return cut, edit_for(self.map, cut)
            for group, failure in failures.items():
                self.frozen[group] = self.map.blame(group.units, failure.reason, failure.module)

    def held(self) -> list[FrozenChannels]:
        """Return the frozen channels other than the model's outputs, the costliest first."""
        late = [FrozenChannels(cause, g.layers, self.map.flops_of(g.units)) for g, cause in self.frozen.items()]
        return sorted((each for each in self.map.held() + late if each.cause != OUTPUT), key=lambda each: -each.flops)

    def _trial_cut(self) -> np.ndarray:
        generator = np.random.RandomState(0)
        cut = self.map.everything()
        for group in self.map.groups:
            share = generator.uniform(0.2, 0.45)
            cut[generator.permutation(group.units)[: max(1, int(share * len(group)))]] = False
        return cut

    def _failures(self, cut: np.ndarray) -> dict[ChannelGroup, Failure]:
        """Halve the cut groups until those at fault stand alone. Each is tried on top of those that passed."""
        failures: dict[ChannelGroup, Failure] = {}
        passed = self.map.everything()

        def bisect(groups: list[ChannelGroup], first: bool = False) -> None:
            attempt = passed.copy()
            for group in groups:
                attempt[group.units] = cut[group.units]
            failure = self._check.failure(self.map, attempt, run_first=not first)
            if failure is None:
                passed[:] = attempt
                return
            uncut = self._check.failure(self.map, passed) if first else None
            if uncut:
                raise PrunelabError(
                    f"No cut of this model can be checked, since it does not follow its own graph even uncut "
                    f"({uncut.reason}). Switch off whatever is random or stateful in eval mode."
                )
            if len(groups) == 1:
                failures[groups[0]] = failure
            else:
                bisect(groups[: len(groups) // 2])
                bisect(groups[len(groups) // 2 :])

        cut_groups = [group for group in self.map.groups if not cut[group.units].all()]
        if cut_groups:
            bisect(cut_groups, first=True)
        return failures
