"""Class-blind pruning (See et al. 2016, arXiv:1606.09274)."""

from prunelab.methods.job import Job
from prunelab.methods.registry import register
from prunelab.methods.weights.sparsifying import APPLIES_TO, RetrainingOptions, Rounds


@register("class-blind", applies_to=APPLIES_TO, budgets=("weights",), options=RetrainingOptions, any_task=True)
def class_blind(job: Job, options: RetrainingOptions) -> None:
    """Cut once, at one threshold for all layers, and fine-tune under the mask."""
    Rounds(job, options.first_cut(job), 1).run()
