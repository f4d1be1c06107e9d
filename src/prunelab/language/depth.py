"""The methods that remove whole layers, for a decoder. They go by its last hidden states, and train at the end."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import Any, TypeAlias

from torch import Tensor
from torch.nn.functional import cosine_similarity

from prunelab.artifact import Artifact
from prunelab.language.distilling import Training
from prunelab.language.examples import Tokens
from prunelab.language.problem import Pruned, TextProblem
from prunelab.language.refitting import Plan, refitted
from prunelab.language.sensitivity import divergences, without_each
from prunelab.methods.depth.bert_theseus import BertTheseusOptions, Replacement
from prunelab.methods.depth.consensus.distances import Reference
from prunelab.methods.depth.consensus.method import ConsensusOptions, vote
from prunelab.methods.depth.removal import RemovalOptions
from prunelab.methods.depth.scored import ScoredOptions
from prunelab.structure.modules.building import reinitialise
from prunelab.support.console import note
from prunelab.support.errors import OutOfReachError

# Each round passes once for every layer, so it reads at most so many tokens, and compares so many positions.
MOST_TOKENS, MOST_POSITIONS = 4096, 512

# From the layers that are left and those of them that may go, to the next to go and what to record about the choice.
Choose: TypeAlias = Callable[[list[int], list[int]], tuple[int, dict[str, Any]]]


def first_blocks(problem: TextProblem, options: RemovalOptions) -> Pruned:
    return _remove(problem, options, lambda layers, candidates: (candidates[0], {}))


def random_blocks(problem: TextProblem, options: RemovalOptions) -> Pruned:
    generator = Random(problem.seed)
    return _remove(problem, options, lambda layers, candidates: (generator.choice(candidates), {}))


def cosine_blocks(problem: TextProblem, options: ScoredOptions) -> Pruned:
    decoder, batches = problem.shapes.decoder, _sample(problem, options.samples)

    def choose(layers: list[int], candidates: list[int]) -> tuple[int, dict[str, Any]]:
        likeness = dict.fromkeys(layers, 0.0)
        for batch in batches:
            stream, calls = decoder.start(batch.ids)
            for number in layers:
                before, stream = stream, calls[number](decoder.layers[number], stream)
                likeness[number] += float(cosine_similarity(before.float(), stream.float(), -1)[batch.real].sum())
        return max(candidates, key=likeness.__getitem__), {}

    return _remove(problem, options, choose)


def loss_blocks(problem: TextProblem, options: ScoredOptions) -> Pruned:
    decoder, batches, original = problem.shapes.decoder, _sample(problem, options.samples), list[Tensor]()

    def choose(layers: list[int], candidates: list[int]) -> tuple[int, dict[str, Any]]:
        if not original:
            original.append(without_each(decoder, batches, range(problem.shapes.depth), [], MOST_POSITIONS)[0])
        _, without, _ = without_each(decoder, batches, layers, candidates, MOST_POSITIONS)
        losses = divergences(decoder, original[0], list(without.values()))
        return candidates[losses.index(min(losses))], {}

    return _remove(problem, options, choose)


def consensus(problem: TextProblem, options: ConsensusOptions) -> Pruned:
    """A position's class is its next token."""
    decoder, batches = problem.shapes.decoder, _sample(problem, options.samples)

    def choose(layers: list[int], candidates: list[int]) -> tuple[int, dict[str, Any]]:
        whole, without, tokens = without_each(decoder, batches, layers, candidates, MOST_POSITIONS)
        measured, names = tuple(dict.fromkeys([*options.metrics, "cka"])), [_name(problem, n) for n in candidates]
        scores = Reference(whole.cpu(), tokens.cpu()).distances_of_all([x.cpu() for x in without.values()], measured)
        distances = {metric: dict(zip(names, (each[metric] for each in scores), strict=True)) for metric in measured}
        record = vote(distances, options.metrics)
        return candidates[names.index(record["removed"])], record

    return _remove(problem, options, choose)


def bert_theseus(problem: TextProblem, options: BertTheseusOptions) -> Pruned:
    """A run's successor is its first layer. Runs are taken from the back, until the budget is met."""
    shapes, removable, trainer = problem.shapes, problem.removable, problem.trainer
    _require_reachable(problem, max(shapes.depth - len([each for each in removable if each]), 1))

    def kept_with(group: int) -> list[int]:
        kept = list(range(shapes.depth))
        for start in reversed(range(0, shapes.depth, group)):
            if options.group or not _allows(problem, len(kept)):
                kept = [n for n in kept if not (start < n < start + group and n in removable)]
        return kept

    group = options.group or next(n for n in range(2, shapes.depth + 2) if _allows(problem, len(kept_with(n))))
    layers = kept_with(group)
    _require_reachable(problem, len(layers))
    cut = _cut(problem, layers)
    training = Training(cut.model, problem.teacher, trainer, problem.recovery == "labels")
    student, original, successors = training.student, shapes.decoder, cut.model.get_submodule(shapes.decoder.path)
    if options.starts_fresh:
        reinitialise(successors)
    steps = trainer.before_last_phase(options.replacing)
    replacement = Replacement(successors, options, steps)

    def mixed(ids: Tensor) -> Tensor:
        (stream, own_calls), (_, calls) = student.start(ids), original.start(ids)
        for place, (first, end) in enumerate(zip(layers, [*layers[1:], shapes.depth], strict=True)):
            through_run = stream.to(original.weight.dtype)
            with original.arithmetic():
                for number in range(first, end):
                    through_run = calls[number](original.layers[number], through_run)
            replaced = own_calls[place](student.layers[place], stream)
            stream = replaced.where(replacement.draw(replaced), through_run)
        return student.finish(ids, stream)

    training.phase(steps, mixed, [replacement], "Replacing")
    settings = training.finish()
    removed = [_name(problem, number) for number in range(shapes.depth) if number not in layers]
    return Pruned(cut, {"group": group, "removed_layers": removed}, trainer.spent, settings)


def _remove(problem: TextProblem, options: RemovalOptions, choose: Choose) -> Pruned:
    shapes, layers, rounds = problem.shapes, list(range(problem.shapes.depth)), []
    # As in a stage of any other model, the first layer stays unless the option min_blocks is 0.
    removable = [number for number in problem.removable if number or not options.min_blocks]
    _require_reachable(problem, max(shapes.depth - len(removable), options.min_blocks, 1))
    while not _allows(problem, len(layers)):
        candidates = [number for number in layers if number in removable]
        with problem.inference():
            number, record = problem.trainer.journal.once("Choosing", lambda: choose(layers, candidates))  # noqa: B023
        layers.remove(number)
        cost = shapes.cost(shapes.sizes, len(layers))
        note(f"Removed {_name(problem, number)}: {cost.flops / problem.budget.start.flops:.2%} of the FLOPs remain")
        rounds.append(
            {"removed": _name(problem, number), "flops": cost.flops, "params": cost.params, "steps": 0} | record
        )
    cut = _cut(problem, layers)
    settings = Training(cut.model, problem.teacher, problem.trainer, problem.recovery == "labels").finish()
    return Pruned(cut, {"rounds": rounds}, problem.trainer.spent, settings)


def _cut(problem: TextProblem, layers: Sequence[int]) -> Artifact:
    shapes = problem.shapes
    if not problem.repairs:
        return shapes.sliced(layers, shapes.whole())
    plan = replace(Plan.whole(shapes), layers=tuple(layers))
    with problem.inference():
        return refitted(shapes, plan, problem.calibration(None), problem.sensitivities)


def _allows(problem: TextProblem, depth: int) -> bool:
    return problem.budget.allows(problem.shapes.cost(problem.shapes.sizes, depth))


def _require_reachable(problem: TextProblem, fewest: int) -> None:
    held = problem.shapes.held.get("layers")
    if held:
        raise OutOfReachError(f"The model has no removable layer: {held}.")
    smallest = problem.shapes.cost(problem.shapes.sizes, fewest)
    problem.budget.require_reachable(smallest, f"it has {fewest} of the {problem.shapes.depth} layers.")


def _sample(problem: TextProblem, samples: int) -> list[Tokens]:
    return problem.train.first(samples).within(MOST_TOKENS).batches(problem.shapes.decoder.weight.device)


def _name(problem: TextProblem, number: int) -> str:
    return f"{problem.shapes.decoder.path}.{number}"


# `auto` is the only other method that takes a decoder.
DEPTH_METHODS: dict[str, Callable[[TextProblem, Any], Pruned]] = {
    "bert-theseus": bert_theseus,
    "consensus": consensus,
    "cosine-blocks": cosine_blocks,
    "first-blocks": first_blocks,
    "loss-blocks": loss_blocks,
    "random-blocks": random_blocks,
}
