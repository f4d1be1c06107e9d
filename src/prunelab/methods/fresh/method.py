"""A fresh, shallow network in the place of a plain MLP, for budgets at which little of the old one can survive."""

from collections.abc import Callable
from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from prunelab.data.batch import called
from prunelab.methods import Candidate, MethodOptions, Problem, register
from prunelab.methods.fresh.arrays import fresh_for_arrays
from prunelab.methods.fresh.columns import CHOOSING, with_chosen_columns, within_flash
from prunelab.methods.fresh.network import MlpShape, fresh_settings, largest_shape
from prunelab.methods.fresh.rows import (
    MOST_ROWS_PASSES,
    MOST_ROWS_STEPS,
    comparisons_of_trees,
    fresh_for_rows,
    ranked_by_trees,
    settings_for_rows,
    takes_rows,
    takes_table,
)
from prunelab.methods.meters import MOST_TRIES, Meters
from prunelab.methods.precision import at_precision
from prunelab.structure.cost import measure_cost
from prunelab.structure.graph.capturing import Graph, capture
from prunelab.structure.graph.plain_chain import plain_chain
from prunelab.support.errors import OutOfReachError
from prunelab.tasks import Classify
from prunelab.training import Turn, label_loss
from prunelab.training.pricing import price_of_steps

# For packets and tables, a third hidden layer pays from this width on.
NARROWEST_DEEP = 16


class FreshOptions(MethodOptions):
    inputs: bool = Field(True, description="Let the network read only some of the inputs.")


@register(
    "fresh",
    applies_to="plain MLPs",
    budgets=("flops", "params", "latency", "flash", "ram"),
    options=FreshOptions,
    must_train=True,
    from_scratch=True,
    keeps_layers=False,
    edition=2,
)
def fresh(problem: Problem, options: FreshOptions) -> Candidate:
    """Train the largest shallow network that fits the budget from scratch, on the inputs that matter most."""
    if not is_plain_mlp(problem, capture(problem.original, problem.example)):
        raise OutOfReachError("fresh replaces a model of only Linear layers and activations. For others, use auto.")
    meters = Meters(problem)
    for _ in range(MOST_TRIES):
        shape = largest_fresh(problem, meters, options.inputs)
        if shape is None:
            least = MlpShape.of(problem, 1, _inputs_read(problem, options.inputs), layers=2).untrained(problem)
            problem.budget.require_reachable(measure_cost(least.model, problem.example), "no layer can be narrower.")
            sizes = {kind: meters.size(least, kind) for kind in meters.resources}
            kind = max(sizes, key=lambda each: sizes[each] / meters.ceilings[each])
            raise meters.refusal(kind, sizes[kind])
        if meters.confirm(shape.untrained(problem)):
            break
    assert shape is not None
    trained = train_fresh(problem, meters, shape, problem.trainer.remaining)
    return meters.with_final_sizes(at_precision(problem, trained))


@torch.no_grad()
def is_plain_mlp(problem: Problem, graph: Graph) -> bool:
    """Say whether the original is Linear layers and activations, from one tensor to raw scores for each class."""
    example = problem.example
    chain = plain_chain(graph) if isinstance(problem.task, Classify) and isinstance(example, Tensor) else None
    if chain is None or chain.layers[-1].activations:
        return False
    scores = called(problem.original, example.clone())
    return isinstance(scores, Tensor) and scores.ndim == 2


def largest_fresh(problem: Problem, meters: Meters, cuts_inputs: bool) -> MlpShape | None:
    """Find the largest network within the budget, if any is."""
    inputs = _inputs_read(problem, cuts_inputs)
    comparisons = comparisons_of_trees(problem) if cuts_inputs and _compares(problem, meters) else []
    if comparisons:
        return largest_shape(problem, meters, lambda units: MlpShape.of(problem, units, None, 2).comparing(comparisons))
    # The flash of a table's C depends on which inputs it reads, so they are ranked first.
    ranking = ranked_by_trees(problem) if inputs and takes_rows(problem) else ()

    def largest(layers: int) -> MlpShape | None:
        return largest_shape(problem, meters, lambda units: MlpShape.of(problem, units, inputs, layers, ranking))

    deep = largest(3) if takes_rows(problem) else None
    return deep if deep and deep.widths[0] >= NARROWEST_DEEP else largest(2)


def _compares(problem: Problem, meters: Meters) -> bool:
    """Say whether the network gets comparisons of a packet's fields, since port 443 is no nearer to 444 than to 80.

    They are neither parameters nor FLOPs, so only a budget of flash charges for them. They cannot be had from inputs
    that were rounded to int8.
    """
    is_charged = "flash" in meters.resources
    return problem.train.preprocessing.kind == "packets" and is_charged and not problem.target.fully_integer


def afforded_steps(problem: Problem, shape: MlpShape) -> int:
    """Return the steps for a network of that shape, out of all the training that is left."""
    trainer = problem.trainer
    if trainer.allowance is None:
        return trainer.remaining
    model, is_for_rows = shape.untrained(problem).model, takes_rows(problem)
    turn = Turn(problem.train, settings_for_rows(problem) if is_for_rows else fresh_settings(problem, "soap", 0.0))
    price = price_of_steps(model, turn)
    if is_for_rows:
        most = min(MOST_ROWS_STEPS, MOST_ROWS_PASSES * price.steps_per_epoch)
        price = replace(price, most_steps=round(most / (1 - CHOOSING)) if takes_table(problem) else most)
    return trainer.steps_for(model, label_loss, turn, price)


def train_fresh(problem: Problem, meters: Meters, shape: MlpShape, steps: int) -> Candidate:
    """Choose the inputs of a network of that shape, and train it."""
    if takes_table(problem):
        chosen, steps = with_chosen_columns(problem, shape, steps)
        if chosen is not shape:
            shape = within_flash(problem, meters, chosen) or shape
    return (fresh_for_rows if takes_rows(problem) else fresh_for_arrays)(problem, shape, steps)


def _inputs_read(problem: Problem, cuts_inputs: bool) -> Callable[[int], int] | None:
    """Return how many inputs a network reads at each width, or None for all."""
    if not cuts_inputs:
        return None
    # Beyond some dozens, more inputs let a network learn a table's few rare rows by heart.
    return (lambda width: min(4 * width // 3, 24 + width // 4)) if takes_rows(problem) else lambda width: 2 * width
