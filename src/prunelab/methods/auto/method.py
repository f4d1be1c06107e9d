"""Price every kind of cut in loss for each unit of cost, make the cheapest, repair in closed form, then distil."""

import torch
from sklearn.metrics import f1_score
from torch import Tensor

from prunelab.console import note
from prunelab.data.batch import called
from prunelab.errors import OutOfReachError
from prunelab.evaluation.measurement import predictions
from prunelab.methods.auto.candidate import Candidate
from prunelab.methods.auto.cuts import Cuts
from prunelab.methods.auto.cutting import best_cut, depth_variants
from prunelab.methods.auto.distilling import distil
from prunelab.methods.auto.fresh import Shape, fresh_network, largest_shape
from prunelab.methods.auto.options import AutoOptions
from prunelab.methods.auto.resizing import best_size
from prunelab.methods.auto.validation import verdicts
from prunelab.methods.job import Job
from prunelab.methods.meters import Meters
from prunelab.methods.precision import quantise
from prunelab.methods.registry import register
from prunelab.methods.width.narrowing import APPLIES_TO
from prunelab.structure.plain_chain import plain_chain

MOST_TRIES = 3
# A repaired model that agrees with the original this often leaves a fresh one nothing to win.
FAITHFUL = 0.99
FRESH_SHARE, FEWEST_FRESH_STEPS = 0.8, 200


@register(
    "auto",
    applies_to=APPLIES_TO,
    budgets=("flops", "params", "width", "latency", "flash"),
    options=AutoOptions,
    recovery="distill",
    any_task=True,
)
def auto(job: Job, options: AutoOptions) -> None:
    """Cut blocks, channels and inputs by one measure of loss, repair in closed form, then distil. The default."""
    if not job.budget.limits:
        _finish(job, _trained(job, _at_precision(job, Candidate.of(job.original))))
        return
    chosen = job
    if options.resize and not job.budget.width:
        chosen = best_size(job, lambda tried: best_cut(tried, _meters(tried, options)))
    _prune(chosen, options)
    if chosen is not job:
        job.take_result_of(chosen)
        job.trainer.spent += chosen.trainer.spent
        job.trainer.diverged, job.measured = chosen.trainer.diverged, chosen.measured


def _prune(job: Job, options: AutoOptions) -> None:
    meters = _meters(job, options)
    root: Cuts = job.memo["variants"][0].cuts
    best, refusal = None, None
    try:
        best = _confirmed(job, meters)
    except OutOfReachError as error:
        refusal = error
    if shape := _fresh_shape(job, options, root, meters, best):
        best = _contest(job, best, shape)
    elif best:
        best = _trained(job, best)
    if best is None:
        assert refusal is not None
        raise refusal
    if job.precision == "int8" and best.quantization is None:
        best.quantization = quantise(job, best.model, best.assignment)
    for kind, resource in meters.resources.items():
        # Flash depends on the zeros among the final weights. The final time is for the caller to measure.
        size = best.measured[kind] if resource.noisy else meters.size(best.model, kind)
        job.measured[kind] = size, meters.ceilings[kind], resource.start
    _finish(job, best)
    job.details["calibration_samples"] = len(root.calibration.feed)


def _meters(job: Job, options: AutoOptions) -> Meters:
    """Also analyses the model, the first time."""
    meters = Meters(job, options.int8 or job.precision == "int8")
    if "variants" not in job.memo:
        job.memo["variants"] = list(depth_variants(job, options, timed="latency" in meters.resources))
    return meters


def _finish(job: Job, best: Candidate) -> None:
    job.model, job.quantization, job.trainer.recipe = best.model, best.quantization, best.recipe or job.trainer.recipe
    job.edits += best.edits
    job.details |= best.details


def _confirmed(job: Job, meters: Meters) -> Candidate:
    """The best cut. If a fresh timing of its export misses the budget, it is made again before any step is spent."""
    best = _at_precision(job, job.memo.pop("cut", None) or best_cut(job, meters))
    for _ in range(MOST_TRIES - 1):
        timed = not job.is_round and any(resource.noisy for resource in meters.resources.values())
        if not timed or meters.confirm(job.deployed_result(best.model, best.quantization), best.measured):
            break
        note("Timed afresh, the export misses the budget. A smaller model is tried.")
        try:
            best = _at_precision(job, best_cut(job, meters))
        except OutOfReachError:
            break
    return best


def _at_precision(job: Job, candidate: Candidate) -> Candidate:
    if job.precision == "int8":
        candidate.quantization = quantise(job, candidate.model, candidate.assignment)
    return candidate


def _trained(job: Job, candidate: Candidate) -> Candidate:
    distil(job, candidate, job.trainer.remaining)
    return candidate


def _fresh_shape(job: Job, options: AutoOptions, root: Cuts, meters: Meters, best: Candidate | None) -> Shape | None:
    allowed = options.fresh and options.depth and not job.protect and not job.budget.width
    if not allowed or job.train.signature or job.trainer.remaining < FEWEST_FRESH_STEPS:
        return None
    chain = plain_chain(root.analysis.graph)
    with torch.no_grad():
        if (
            chain is None
            or chain.layers[-1].activations
            or not isinstance(called(job.original, job.example.clone()), Tensor)
        ):
            return None
    if best and verdicts(job, [best.model])[0].accuracy >= FAITHFUL:
        return None
    return largest_shape(job, meters, options.inputs)


def _contest(job: Job, repaired: Candidate | None, shape: Shape) -> Candidate:
    """Both are trained, out of the same steps, and the validation data decides."""
    fresh = fresh_network(job, shape, int(job.trainer.remaining * (FRESH_SHARE if repaired else 1)))
    if repaired is None:
        return fresh
    distil(job, repaired, job.trainer.remaining)
    feed = job.val if len(job.val) else job.train
    labels = feed.samples.labels
    scores = {
        name: float(f1_score(labels, predictions(candidate.model, feed), labels=labels.unique(), average="macro"))
        for name, candidate in (("repaired", repaired), ("fresh", fresh))
    }
    note(f"Macro-F1 on validation data: {scores['repaired']:.3f} repaired, {scores['fresh']:.3f} for a fresh network")
    winner = fresh if scores["fresh"] > scores["repaired"] else repaired
    winner.details["validation_macro_f1"] = scores
    return winner
