"""`--max-drop`: the smallest model that a method makes within so many points on validation data.

The points are those of the user's `val_metric`, or else of accuracy, or else of likeness to the original's outputs.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from prunelab.console import note, quietly, warn
from prunelab.errors import OutOfReachError, PrunelabError
from prunelab.evaluation.fidelity import nearness
from prunelab.evaluation.figures import labelled_figures
from prunelab.evaluation.measurement import predictions
from prunelab.methods.budget import Limit
from prunelab.methods.job import Job
from prunelab.methods.precision import run_at_precision
from prunelab.methods.registry import Method, Options
from prunelab.search import Bracket, Outcome, geometric, search
from prunelab.structure.cost import measure_cost
from prunelab.structure.running import clone
from prunelab.structure.weights import count_nonzero_weights

TRIALS = 7
# The search ends once the size that passed is within this factor of one that did not.
NEAR_ENOUGH = 1.03
ONE_SIDED_95 = 1.645


def drop_with_margin(before: Tensor, after: Tensor) -> tuple[float, float]:
    """In points, from which samples each model gets right.

    The margin is for a paired difference. Only the samples on which the two differ add to it, and one more is
    assumed, so that a small set on which they happen to agree does not pass for certainty.
    """
    lost, gained, count = int((before & ~after).sum()), int((after & ~before).sum()), len(before)
    deviation = math.sqrt(lost + gained + 1 - (lost - gained) ** 2 / count)
    return 100 * (lost - gained) / count, 100 * ONE_SIDED_95 * deviation / count


def prune_within_drop(job: Job, method: Method, options: Options, most: float) -> None:
    """By bisection on the budget. The trials share the job's steps."""
    kind, (what, drop_of) = "weights" if "weights" in method.budgets else "flops", _judge(job, most)
    tried: list[dict[str, Any]] = []

    def attempt(share: float) -> Outcome[Job]:
        limit = Limit.parse(f"{kind}={max(100 * share, 1e-4):.4f}%")
        trainer = job.trainer.another(job.trainer.remaining // (TRIALS - len(tried)))
        budget = replace(job.budget, limits=(limit,))
        trial = replace(job, model=clone(job.original), budget=budget, trainer=trainer, edits=[], details={})
        try:
            with quietly():
                run_at_precision(trial, method, options)
        except OutOfReachError:
            if share > 1 / NEAR_ENOUGH and not tried:
                raise
            return Outcome(share, False)
        job.trainer.spent += trainer.spent
        drop, margin = drop_of(_as_shipped(trial))
        within = drop + margin <= most and not trainer.diverged
        tried.append({"keep": limit.text, "drop_pp": drop, "margin_pp": margin, "within": within})
        note(f"At {limit.text}, {what} drops by {drop:.3g}" + f", with a margin of {margin:.2f}" * bool(margin))
        return Outcome(min(share, _share_reached(trial, kind)), True, trial) if within else Outcome(share, False)

    def propose(bracket: Bracket[Job]) -> float | None:
        return geometric(bracket, NEAR_ENOUGH) if len(tried) < TRIALS else None

    best = search(attempt, propose, Bracket[Job](Outcome(1.0, True), Outcome(0.0, False))).result
    if best is None:
        warn(f"No smaller model stayed within {most:g} points, so the model is as it was. Allow more, or add --steps.")
    else:
        job.model, job.budget, job.edits, job.details = best.model, best.budget, best.edits, best.details
        job.trainer.recipe, job.quantization = best.trainer.recipe, best.quantization
    job.details["max_drop"] = {"points": most, "of": what, "validation_samples": len(job.val), "trials": tried}


def _judge(job: Job, most: float) -> tuple[str, Callable[[nn.Module], tuple[float, float]]]:
    """What is measured, and a function for a model's drop in it and that drop's margin."""
    if metric := job.val_metric:
        start = metric(job.original)
        return "val_metric", lambda model: (start - metric(model), 0.0)
    if job.has_classes:
        if (least := 100 * ONE_SIDED_95 / max(len(job.val), 1)) > most:
            raise PrunelabError(
                f"{len(job.val):,} validation samples cannot show a drop of at most {most:g} points: their margin "
                f"alone is {least:.2f}. Allow more with --max-drop, or give more with --val."
            )
        before = predictions(job.original, job.val) == (labels := job.val.samples.labels)
        return "accuracy", lambda model: drop_with_margin(before, predictions(model, job.val) == labels)
    if accuracy := labelled_figures(job.original, job.val, job.task).get("accuracy"):
        return "accuracy", lambda model: (
            100 * (accuracy - labelled_figures(model, job.val, job.task)["accuracy"]),
            0.0,
        )
    few = job.val.over(job.val.samples.limited(2, seed=0))
    name = next(iter(nearness(job.original, job.original, few, job.task).likeness), "fidelity")
    return name, lambda model: (100 * min(1 - nearness(model, job.original, job.val, job.task).share_kept, 1), 0.0)


def _as_shipped(trial: Job) -> nn.Module:
    if trial.quantization is None:
        return trial.model
    return trial.target.shipped(trial.deployed_result(trial.model, trial.quantization))


def _share_reached(trial: Job, kind: str) -> float:
    if kind == "weights":
        return count_nonzero_weights(trial.model) / trial.budget.weights
    return measure_cost(trial.model, trial.example).flops / trial.budget.start.flops
