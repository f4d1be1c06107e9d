"""A control for block-ranking methods: remove blocks at random."""

from random import Random

from prunelab.methods.depth.removal import APPLIES_TO, Removal, RemovalOptions
from prunelab.methods.job import Job
from prunelab.methods.registry import register


@register("random-blocks", applies_to=APPLIES_TO, budgets=("flops", "params"), options=RemovalOptions, any_task=True)
def random_blocks(job: Job, options: RemovalOptions) -> None:
    """Remove blocks at random. A control."""
    generator = Random(job.seed)
    Removal(job, options).run(lambda candidates, removed: (generator.choice(candidates), {}))
