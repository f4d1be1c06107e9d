"""A control for block-ranking methods: remove blocks from front to back."""

from prunelab.methods.candidate import Candidate
from prunelab.methods.depth.removal import APPLIES_TO, Removal, RemovalOptions
from prunelab.methods.problem import Problem
from prunelab.methods.registry import register


@register("first-blocks", applies_to=APPLIES_TO, budgets=("flops", "params"), options=RemovalOptions, any_task=True)
def first_blocks(problem: Problem, options: RemovalOptions) -> Candidate:
    """Remove blocks from front to back. A control."""
    return Removal(problem, options).run(lambda candidates, removed: (candidates[0], {}))
