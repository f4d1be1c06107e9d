"""Shallower variants of a plain MLP, each repaired in closed form so that its other cuts can be priced."""

from collections.abc import Iterator

import numpy as np

from prunelab.methods import Candidate, Problem
from prunelab.methods.auto.cuts import Cuts
from prunelab.structure.blocks.chains import find_chains
from prunelab.structure.edits.kinds import LinearLayer, ReplaceLayers
from prunelab.structure.graph.plain_chain import plain_chain
from prunelab.structure.modules.running import runs

# Each depth tried is about this share of the one before.
SHARE = 0.4


def shallower(cuts: Cuts, problem: Problem) -> Iterator[Candidate]:
    """Yield versions with evenly spaced hidden layers, each refitted to take over the run of layers before it."""
    graph = cuts.analysis.graph
    chains = find_chains(graph)
    if plain_chain(graph) is None or len(chains) != 1:
        return
    *hidden, head = chains[0]
    depth, last = len(hidden), len(hidden) - 1
    while depth > 1:
        depth = max(1, min(depth - 1, round(SHARE * depth) if depth > 4 else depth - 1))
        # An activation in the model's own code stays behind its layer, and the first would act on the inputs.
        evenly = np.linspace(0, last, depth) if hidden[0].fixed else np.linspace(0, last, depth + 1)[1:]
        staying = {*evenly.round().astype(int).tolist(), len(hidden)}
        layers: dict[str, LinearLayer | None] = {}
        width = hidden[0].layer.in_features
        for number, link in enumerate([*hidden, head]):
            if number not in staying:
                layers |= dict.fromkeys(link.modules)
                continue
            if number - 1 not in staying and number:
                layers[link.modules[0]] = LinearLayer(in_features=width, out_features=link.layer.out_features)
            width = link.layer.out_features
        if any(cuts.analysis.model.get_submodule(name) in cuts.analysis.protected for name in layers):
            continue
        if not runs(cuts.analysis.shaped([ReplaceLayers(layers=layers)]), problem.example):
            continue
        candidate = _fitted(cuts, problem, layers)
        candidate.details["removed_layers"] = [link.modules[0] for n, link in enumerate(hidden) if n not in staying]
        yield candidate


def _fitted(cuts: Cuts, problem: Problem, layers: dict[str, LinearLayer | None]) -> Candidate:
    cuts.measure()
    cut = problem.given.copy()
    cut.apply(ReplaceLayers(layers=layers))
    for name in filter(layers.get, layers):
        for parameter in cut.model.get_submodule(name).parameters():
            parameter.detach().zero_()
    cuts.refit(cut)
    return cut
