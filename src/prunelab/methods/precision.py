"""Quantising a candidate to int8, whichever method made it."""

import hashlib
import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from torch import nn
from torch.fx import Node

from prunelab.artifact.quantization import Quantization
from prunelab.data.batch import Inputs, first_tensor
from prunelab.methods.problem import Candidate, Problem
from prunelab.quantization.integer_graph import Assignment, IntegerGraph, dummy_scales
from prunelab.quantization.quantizer import MOST_COLUMNS, WEIGHT_SHARE, Quantizer
from prunelab.repair.calibration import fewest
from prunelab.structure.cost import LayerShape
from prunelab.structure.graph.capturing import shape_of
from prunelab.structure.graph.linear_ops import Owner
from prunelab.structure.modules.running import clone, evaluating
from prunelab.targets.deployed import Deployed
from prunelab.targets.target import TimedTarget
from prunelab.targets.timing import interleaved
from prunelab.training.journal import State

# The integer layers together may lose the task's tolerance. Under a latency budget, the time that a float layer takes
# has to be cut elsewhere, which may lose far more. So the choices that lose so many times as much compete there.
LOOSENESS = (1, 4, 16)
# A conversion may also change the tensor's layout, which costs several times the conversion itself.
CONVERSION_FACTORS = (1.0, 4.0)
# A choice with fewer integer layers must be faster by this share and this many seconds.
CLEARLY_FASTER, NOTICEABLE = 0.02, 5e-5
SECONDS_TIMED = 0.5
# Convolutions that stand alone among float operations stay floats, if they have at most this share of the FLOPs.
LONE_SHARE = 0.03

# Calibration takes the inputs that so many FLOPs pay for.
FLOPS, FEWEST_SAMPLES, MOST_SAMPLES = 1e11, 128, 1024
MOST_VALUES = 2**25
# So many are enough to tell which layers are sensitive.
ASSIGNING_SAMPLES = 48
# Compensated rounding takes most of the time in layers with more inputs than this.
QUICK_COLUMNS = 2048


def at_precision(problem: Problem, candidate: Candidate) -> Candidate:
    """Quantise the candidate in place, if it should be int8 and is not yet."""
    if problem.precision.is_quantised and candidate.quantization is None:
        scales = quantise(problem.at_size_of(candidate), candidate.model, candidate.assignment)
        candidate.set_fields(quantization=scales)
    return candidate


def quantised_copy(problem: Problem, candidate: Candidate) -> Candidate:
    """Return a quantised copy of a finished candidate. A search makes many, so each is made quickly."""
    model = clone(candidate.model)
    scales = quantise(problem.continuing_from(candidate), model, quick=True)
    return replace(candidate, model=model).with_fields(quantization=scales)


def quantise(
    problem: Problem, model: nn.Module, assignment: Assignment | None = None, quick: bool = False
) -> Quantization:
    """Equalise and round the weights of `model` in place, and return its scales."""
    samples, columns = (FEWEST_SAMPLES, QUICK_COLUMNS) if quick else (MOST_SAMPLES, MOST_COLUMNS)

    def made() -> State:
        with evaluating(model):
            batches, target = _batches(problem, samples), problem.target
            quantizer = Quantizer(model, batches, problem.task, columns, target.fully_integer, target.dynamic_scales)
            chosen = assignment or assign_precisions(quantizer, problem)
            scales = quantizer.finish(chosen, target.name, target.integer_tables)
            return {"scales": scales.model_dump(), "model": model.state_dict()}

    found = problem.trainer.journal.once("Quantising", made)
    model.load_state_dict(found["model"])
    return Quantization.model_validate(found["scales"])


def planned_assignments(problem: Problem, model: nn.Module) -> list[Assignment]:
    """Return the layers that `quantise` would choose for a model, and then any faster choices that lose more."""

    def chosen() -> list[tuple[list[str], list[str], float]]:
        copy = clone(model)
        with evaluating(copy):
            batches = _batches(problem, ASSIGNING_SAMPLES)
            quantizer = Quantizer(copy, batches, problem.task, dynamic=problem.target.dynamic_scales)
            found = dict.fromkeys(assign_precisions(quantizer, problem, looseness) for looseness in LOOSENESS)

        def names(owners: frozenset[Owner]) -> list[str]:
            return [name for name, calls in quantizer.layers.items() if calls[0].owner in owners]

        return [(names(each.floats), names(each.weights_only), each.loss) for each in found]

    def owners(names: list[str]) -> frozenset[Owner]:
        return frozenset((model.get_submodule(path), key) for path, _, key in (name.rpartition(".") for name in names))

    found = problem.trainer.journal.once("Choosing precisions", chosen)
    return [Assignment(owners(floats), owners(weights_only), loss) for floats, weights_only, loss in found]


def _batches(problem: Problem, most: int) -> list[Inputs]:
    """Return the calibration batches. They are all held in memory, so large inputs are fewer too."""
    by_flops = int(FLOPS / max(problem.budget.start.flops, 1))
    by_memory = MOST_VALUES // first_tensor(problem.example)[0].numel()
    count = min(most, max(fewest(problem.train, FEWEST_SAMPLES), min(by_flops, by_memory)))
    return list(problem.calibration(count))


# Which layers compute in integers: those where that saves time and costs little accuracy.
#
# Each layer has a cost in integers and one in floats, and a tensor between the two kinds costs a conversion. The
# cheapest choice is a minimum cut. Accuracy enters as a price on each layer's loss, which rises until the sum of the
# losses is small enough. The sum of layer times is rough, so a few such choices are timed as whole models.


def assign_precisions(quantizer: Quantizer, problem: Problem, looseness: float = 1) -> Assignment:
    target, most = problem.target, looseness * problem.task.tolerance
    owners = {op.name: op.owner for op in quantizer.ops.values()}
    if not (target.integer_kernels or target.fully_integer):
        return Assignment(floats=frozenset(), weights_only=frozenset(owners.values()))
    # Without timings there is nothing to choose by, so every layer computes in integers.
    if target.fully_integer or not isinstance(target, TimedTarget):
        return Assignment(floats=frozenset(), weights_only=frozenset())
    floats = {name for name in owners if quantizer.weight_loss(name, integer=False) > WEIGHT_SHARE * most}
    lone = _lone_convolutions(quantizer) if looseness == 1 else set()
    graph = _PrecisionGraph(quantizer, target, floats | lone)
    choices = [graph.within_loss(most, factor) for factor in (None, *CONVERSION_FACTORS)]
    integer = _fastest(quantizer, problem, target, list(dict.fromkeys([*choices, frozenset()])))
    weights_only = owners.keys() - floats - integer
    loss = graph.loss(integer) + sum(quantizer.weight_loss(name, False) for name in owners if name not in floats)
    in_floats, stored = (frozenset(owners[name] for name in names) for names in (floats, weights_only))
    return Assignment(in_floats, stored, loss)


def _lone_convolutions(quantizer: Quantizer) -> set[str]:
    """Name the convolutions that pass no bytes to or from another layer, if they are a small part of the work.

    Such a layer's output would be rounded only because the kernel gives bytes. In DeiT-Tiny, the patch embedding has
    a fortieth of the FLOPs, and in integers it makes two fifths of the divergence.
    """
    ops, links = quantizer.ops.values(), IntegerGraph(quantizer.graph, quantizer.layers).links
    linked = {node for maker, _, taker in links for node in (maker, taker)}
    lone = [op for op in ops if op.weight.ndim > 2 and op.node not in linked]
    own, total = (sum(LayerShape.of(op).flops for op in each) for each in (lone, ops))
    return {op.name for op in lone} if own <= LONE_SHARE * total else set()


class _PrecisionGraph:
    """The choice of precisions as a graph, whose vertices are the layers' calls and the sums and joins between them."""

    def __init__(self, quantizer: Quantizer, target: TimedTarget, floats: set[str]) -> None:
        self._quantizer = quantizer
        self._conversion = target.conversion_seconds() * target.timing.batch
        self._ops = {op.node: op for op in quantizer.ops.values() if op.name not in floats}
        self._graph = IntegerGraph(quantizer.graph, [op.name for op in self._ops.values()])
        shapes = {node: LayerShape.of(op) for node, op in self._ops.items()}
        in_floats, in_integers = (target.layer_seconds(shapes.values(), integer) for integer in (False, True))
        self._saved = {node: in_floats[shape] - in_integers[shape] for node, shape in shapes.items()}
        self._weight_losses = {
            op.name: quantizer.weight_loss(op.name, True) - quantizer.weight_loss(op.name, False)
            for op in self._ops.values()
        }

    def within_loss(self, most: float, conversion_factor: float | None) -> frozenset[str]:
        """Return the fastest choice that loses little enough, or without a factor that of the most integer FLOPs."""
        found = self._cheapest(conversion_factor, 0.0)
        if self.loss(found) <= most:
            return found
        # The price is in seconds for each unit of loss. It is bisected on a log scale.
        low, high, found = -9.0, 6.0, frozenset()
        for _ in range(12):
            middle = (low + high) / 2
            tried = self._cheapest(conversion_factor, 10**middle)
            if self.loss(tried) <= most:
                high, found = middle, tried
            else:
                low = middle
        return found

    def loss(self, integer: frozenset[str]) -> float:
        """Estimate what these layers lose by computing in integers, beyond what storing their weights so does."""
        tensors = set(IntegerGraph(self._quantizer.graph, integer).tensors().values())
        activations = sum(self._quantizer.tensor_losses[node] for node in tensors)
        return activations + sum(self._weight_losses[name] for name in sorted(integer))

    def _cheapest(self, conversion_factor: float | None, price: float) -> frozenset[str]:
        """Return the integer layers that give the least sum of seconds and `price` times the loss."""
        graph, losses = self._graph, self._quantizer.tensor_losses
        batch = shape_of(graph.graph.input)[0]

        def converting(tensor: Node) -> float:
            return (conversion_factor or 0.0) * self._conversion * math.prod(shape_of(tensor)) / batch

        # What a vertex costs more in integers than in floats, and what an edge costs if its ends differ.
        extra: dict[Node, float] = dict.fromkeys(graph.inputs, 0.0)
        edges: dict[tuple[Node, Node], float] = defaultdict(float)
        for node, op in self._ops.items():
            saved = 1e-11 * LayerShape.of(op).flops + 1e-6 if conversion_factor is None else self._saved[node]
            calls = self._quantizer.layers[op.name]
            extra[node] += price * self._weight_losses[op.name] / len(calls) - saved
            # A layer has one precision, so no cut may part its calls.
            if node is not calls[0].node:
                edges[node, calls[0].node] = edges[calls[0].node, node] = math.inf
        for node, sources in graph.inputs.items():
            extra[node] += sum(converting(source) + price * losses[source] for source in sources)
        for maker, tensor, taker in graph.links:
            edges[maker, taker] += converting(tensor)
            edges[taker, maker] += converting(tensor) + price * losses[tensor]
        for tensor, maker in graph.producers.items():
            read_as_floats = any(user not in graph.inputs and user not in graph.outputs for user in tensor.users)
            extra[maker] += converting(tensor) * read_as_floats
        for tensor in set(graph.tensors().values()) & graph.producers.keys():
            extra[graph.producers[tensor]] += price * losses[tensor]
        return frozenset(self._ops[node].name for node in minimum_cut(extra, edges) if node in self._ops)


def minimum_cut(extra: dict[Node, float], edges: dict[tuple[Node, Node], float]) -> set[Node]:
    """Return the cheapest set, if each member costs its `extra`, and each edge that leaves the set its value."""
    index = {node: number for number, node in enumerate(extra)}
    source, sink = len(index), len(index) + 1
    capacities = np.zeros((sink + 1, sink + 1))
    for node, cost in extra.items():
        capacities[(index[node], sink) if cost > 0 else (source, index[node])] = abs(cost)
    for (start, end), cost in edges.items():
        capacities[index[start], index[end]] = cost
    # SciPy takes whole numbers of 32 bits. No cut need cost more than the one that takes no vertex.
    bound = max(capacities[source].sum(), 1e-30)
    whole = np.rint(capacities.clip(max=2 * bound) / bound * 2**28).astype(np.int32)
    left = whole - csgraph.maximum_flow(sparse.csr_array(whole), source, sink).flow.toarray()
    reached = set(csgraph.breadth_first_order(sparse.csr_array(left > 0), source, return_predecessors=False))
    return {node for node, number in index.items() if number in reached}


def _fastest(
    quantizer: Quantizer, problem: Problem, target: TimedTarget, choices: list[frozenset[str]]
) -> frozenset[str]:
    """Time the choices as whole models. The times are cached, so that the same request gives the same choice."""
    graph, choices = quantizer.graph, sorted(choices, key=len, reverse=True)
    if len(choices) == 1:
        return choices[0]
    layers = [(op.name, LayerShape.of(op)) for op in quantizer.ops.values()]
    digest = hashlib.sha256(ascii([layers, len(graph.nodes), list(map(sorted, choices))]).encode()).hexdigest()[:24]
    keys = [f"model {digest} {number}" for number in range(len(choices))]

    def timed() -> list[float]:
        scales = (dummy_scales(graph, each, target.name) for each in choices)
        manifests = (problem.given.manifest.with_fields(quantization=each) for each in scales)
        drafts = [target.draft(Deployed(graph.model, each)) for each in manifests]
        return [timing.median / 1000 for timing in interleaved(drafts, min(SECONDS_TIMED, target.timing.seconds))]

    target.cache.fill(keys, timed)
    best, seconds = 0, [target.cache.seconds[key] for key in keys]
    noticeable = 0.0 if problem.budget.of_kind("latency") else NOTICEABLE
    for number, each in enumerate(seconds):
        if seconds[best] - each > max(CLEARLY_FASTER * seconds[best], noticeable):
            best = number
    return choices[best]
