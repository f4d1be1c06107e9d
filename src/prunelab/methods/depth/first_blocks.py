"""A control for block-ranking methods: remove blocks from front to back."""

from prunelab.methods import Candidate, Problem, register
from prunelab.methods.depth.removal import APPLIES_TO, Removal, RemovalOptions


@register("first-blocks", applies_to=APPLIES_TO, budgets=("flops", "params"), options=RemovalOptions, any_task=True)
def first_blocks(problem: Problem, options: RemovalOptions) -> Candidate:
    """Remove blocks from front to back. A control."""
    return Removal(problem, options).run(lambda candidates, removed: (candidates[0], {}))
