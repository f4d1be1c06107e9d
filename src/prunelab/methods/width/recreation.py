"""A control for width methods (Broggi et al. 2025): the pruned shape, trained from scratch."""

import numpy as np

from prunelab.methods.job import Job
from prunelab.methods.registry import register
from prunelab.methods.width.narrowing import APPLIES_TO, BUDGETS, Narrowing, WidthOptions
from prunelab.models.initialisation import reinitialise
from prunelab.structure.modules.protection import protected_modules


@register("recreation", applies_to=APPLIES_TO, budgets=BUDGETS, options=WidthOptions, must_train=True, fresh=True)
def recreation(job: Job, options: WidthOptions) -> None:
    """Build the target shape with fresh weights, and train it from scratch. A control."""
    narrowing = Narrowing(job, options)
    narrowing.cut(lambda: narrowing.best(np.zeros(narrowing.map.unit_count), narrowing.counts()))
    reinitialise(job.model, protected_modules(job.model, job.protect))
    job.fine_tune(keep_zeros=False)
