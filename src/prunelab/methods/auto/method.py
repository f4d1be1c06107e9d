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
from prunelab.methods.auto.cutting import best_cut
from prunelab.methods.auto.distilling import distil
from prunelab.methods.auto.options import AutoOptions
from prunelab.methods.auto.resizing import taking
from prunelab.methods.auto.validation import verdicts
from prunelab.methods.fresh.arrays import Shape, fresh_network, largest_for_arrays
from prunelab.methods.fresh.rows import fresh_for_rows, largest_for_rows
from prunelab.methods.job import Job
from prunelab.methods.meters import Meters
from prunelab.methods.precision import quantise
from prunelab.methods.registry import register
from prunelab.methods.width.narrowing import APPLIES_TO
from prunelab.structure.graph.plain_chain import plain_chain

MOST_TRIES = 3
# A repaired model that agrees with the original this often leaves a fresh one nothing to win.
FAITHFUL = 0.99
FRESH_SHARE, FEWEST_FRESH_STEPS = 0.8, 200


@register(
    "auto",
    applies_to=APPLIES_TO,
    budgets=("flops", "params", "width", "latency", "flash", "ram"),
    options=AutoOptions,
    recovery="distill",
    any_task=True,
)
def auto(job: Job, options: AutoOptions) -> None:
    """Cut blocks, channels and inputs by one measure of loss, repair in closed form, then distil. The default."""
    if not job.budget.limits:
        _trained(job, _at_precision(job, Candidate.of(job.original))).hand_to(job)
        return
    meters, best, refusal = Meters(job, options.int8 or job.precision == "int8"), None, None
    try:
        best = _confirmed(job, options, meters)
    except OutOfReachError as error:
        refusal = error
    root: Cuts = job.memo["variants"][0].cuts
    own = taking(job, best.input_shape if best else None)
    if shape := _fresh_shape(job, options, root, meters, best):
        best = _contest(job, best, shape)
    elif best:
        best = _trained(own, best)
    if best is None:
        assert refusal is not None
        raise refusal
    if job.precision == "int8" and best.quantization is None:
        best.quantization = quantise(own, best.model, best.assignment)
    for kind, resource in meters.resources.items():
        # Bytes depend on the final weights and scales. The final time is for the caller to measure.
        size = (
            best.measured[kind]
            if resource.noisy
            else resource.measure(own.deployed_result(best.model, best.quantization))
        )
        job.measured[kind] = size, meters.ceilings[kind], resource.start
    best.hand_to(own)
    own.details["calibration_samples"] = len(root.calibration.feed)
    if best.input_shape:
        note(f"The input shrinks to {' x '.join(map(str, best.input_shape))}.")
        job.take_result_of(own)
        job.trainer.spent, job.trainer.diverged = own.trainer.spent, own.trainer.diverged


def _confirmed(job: Job, options: AutoOptions, meters: Meters) -> Candidate:
    """The best cut. If a fresh timing of its export misses the budget, it is made again before any step is spent."""
    best = _at_precision(job, best_cut(job, options, meters))
    for _ in range(MOST_TRIES - 1) if any(resource.noisy for resource in meters.resources.values()) else ():
        if meters.confirm(taking(job, best.input_shape).deployed_result(best.model, best.quantization), best.measured):
            break
        note("Timed afresh, the export misses the budget. A smaller model is tried.")
        try:
            best = _at_precision(job, best_cut(job, options, meters))
        except OutOfReachError:
            break
    return best


def _at_precision(job: Job, candidate: Candidate) -> Candidate:
    if job.precision == "int8":
        candidate.quantization = quantise(taking(job, candidate.input_shape), candidate.model, candidate.assignment)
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
    if best and not job.is_judged_by_detection and verdicts(job, [best.model])[0].accuracy >= FAITHFUL:
        return None
    return (largest_for_rows if _takes_rows(job) else largest_for_arrays)(job, meters, options.inputs)


def _takes_rows(job: Job) -> bool:
    return job.train.preprocessing.kind in ("packets", "table")


def _contest(job: Job, repaired: Candidate | None, shape: Shape) -> Candidate:
    """Both are trained, out of the same steps, and the validation data decides."""
    steps = int(job.trainer.remaining * (FRESH_SHARE if repaired else 1))
    fresh = (fresh_for_rows if _takes_rows(job) else fresh_network)(job, shape, steps)
    if repaired is None:
        return fresh
    distil(job, repaired, job.trainer.remaining)
    feed, pair = job.val if len(job.val) else job.train, {"repaired": repaired.model, "fresh": fresh.model}
    if job.is_judged_by_detection:
        key, title = "detection_rate", "Detection"
        scores = {name: float(job.detected(model).float().mean()) for name, model in pair.items()}
    else:
        key, title, labels = "macro_f1", "Macro-F1", feed.samples.labels
        scores = {
            name: float(f1_score(labels, predictions(model, feed), labels=labels.unique(), average="macro"))
            for name, model in pair.items()
        }
    note(f"{title} on validation data: {scores['repaired']:.3f} repaired, {scores['fresh']:.3f} for a fresh network")
    winner = fresh if scores["fresh"] > scores["repaired"] else repaired
    winner.details[f"validation_{key}"] = scores
    return winner
