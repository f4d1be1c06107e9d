"""A control for block-ranking methods: remove blocks at random."""

from random import Random

from prunelab.methods import Candidate, Problem, register
from prunelab.methods.depth.removal import APPLIES_TO, Removal, RemovalOptions


@register("random-blocks", applies_to=APPLIES_TO, budgets=("flops", "params"), options=RemovalOptions, any_task=True)
def random_blocks(problem: Problem, options: RemovalOptions) -> Candidate:
    """Remove blocks at random. A control."""
    generator = Random(problem.seed)
    return Removal(problem, options).run(lambda candidates, removed: (generator.choice(candidates), {}))
