"""A control for block-ranking methods: remove blocks from front to back."""

from prunelab.methods.depth.removal import APPLIES_TO, Removal, RemovalOptions
from prunelab.methods.job import Job
from prunelab.methods.registry import register


@register("first-blocks", applies_to=APPLIES_TO, budgets=("flops", "params"), options=RemovalOptions, any_task=True)
def first_blocks(job: Job, options: RemovalOptions) -> None:
    """Remove blocks from front to back. A control."""
    Removal(job, options).run(lambda candidates, removed: (candidates[0], {}))
