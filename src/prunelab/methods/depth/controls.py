"""Controls for the methods that rank blocks: removing them from front to back, or at random."""

from random import Random

from prunelab.methods import Candidate, Problem, register
from prunelab.methods.depth.removal import APPLIES_TO, Removal, RemovalOptions


@register("first-blocks", applies_to=APPLIES_TO, budgets=("flops", "params"), options=RemovalOptions, any_task=True)
def first_blocks(problem: Problem, options: RemovalOptions) -> Candidate:
    """Remove blocks from front to back. A control."""
    return Removal(problem, options).run(lambda candidates, removed: (candidates[0], {}))


@register("random-blocks", applies_to=APPLIES_TO, budgets=("flops", "params"), options=RemovalOptions, any_task=True)
def random_blocks(problem: Problem, options: RemovalOptions) -> Candidate:
    """Remove blocks at random. A control."""
    generator = Random(problem.seed)
    return Removal(problem, options).run(lambda candidates, removed: (generator.choice(candidates), {}))
