"""Price every kind of cut in loss for each unit of cost, make the cheapest, repair in closed form, then distil."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from pydantic import Field
from sklearn.metrics import f1_score
from torch import Tensor, nn

from prunelab.console import note, warn
from prunelab.errors import OutOfReachError
from prunelab.evaluation.measurement import predictions
from prunelab.methods.auto.calibration import FEW_SAMPLES, Calibration
from prunelab.methods.auto.depths import shallower
from prunelab.methods.auto.distilling import distil
from prunelab.methods.auto.fitting_budget import Gauge, edits_within, grain
from prunelab.methods.auto.fresh import Shape, fresh_network, largest_shape
from prunelab.methods.auto.pricing import Pricing
from prunelab.methods.auto.repair import repair
from prunelab.methods.auto.trial import Trial
from prunelab.methods.job import Job
from prunelab.methods.registry import register
from prunelab.methods.width.narrowing import APPLIES_TO, WidthOptions
from prunelab.structure.plain_chain import plain_chain
from prunelab.structure.running import infer
from prunelab.training.losses import softened_divergence

MOST_VALIDATION_SAMPLES, COMPARED_SAMPLES, CHECKED_SAMPLES = 5000, 512, 48
# Rounded widths force large cuts. In a deep ResNet, each later layer's refit makes up for about this share of one.
HEALING = 0.05
# Where the scores are saturated, divergences this small are noise.
ROUNDING = 1e-4
# A repaired model that agrees with the original this often leaves a fresh one nothing to win.
FAITHFUL = 0.99
FRESH_SHARE, FEWEST_FRESH_STEPS = 0.8, 200


class AutoOptions(WidthOptions):
    samples: int | None = Field(
        None, ge=2, description="Calibration inputs. By default 1,024, or up to 8,192 for a cheap model."
    )
    inputs: bool = Field(True, description="Let a first Linear layer stop reading some of the inputs.")
    depth: bool = Field(True, description="Let residual blocks, and a plain MLP's layers, go.")
    fresh: bool = Field(
        True, description="For a plain MLP, try a fresh shallow network too. It learns from the labels."
    )
    int8: bool = Field(False, description="Meet a flash budget with int8 weights, for `export --int8`.")


@dataclass(frozen=True)
class Form:
    """The original or a shallower version of it, with its further cuts."""

    trial: Trial
    pricing: Pricing


@register(
    "auto",
    applies_to=APPLIES_TO,
    budgets=("flops", "params", "width", "latency", "flash"),
    options=AutoOptions,
    recovery="distill",
)
def auto(job: Job, options: AutoOptions) -> None:
    """Cut blocks, channels and inputs by one measure of loss, repair in closed form, then distil. The default."""
    gauge, trials, refusal = Gauge(job, options.int8), [], None
    if "forms" not in job.memo:
        job.memo["forms"] = list(_forms(job, options))
    root: Form = job.memo["forms"][0]
    for form in job.memo["forms"]:
        try:
            trials.append(_best_cut(job, form, root.pricing, gauge))
        except OutOfReachError as error:
            refusal = error
        if trials and not trials[0].edits:
            break
    best = _nearest(job, trials) if trials else None
    if shape := _fresh_shape(job, options, root.pricing, gauge, best):
        best = _contest(job, best, shape)
    elif best:
        distil(job, best, job.trainer.remaining)
    if best is None:
        assert refusal is not None
        raise refusal
    if "flash" in gauge.kinds:
        # Its layout depends on its zeros, and a latency budget may have changed it since.
        best.measured["flash"] = gauge.size(best.model, "flash")
    job.model, job.trainer.recipe = best.model, best.recipe or job.trainer.recipe
    job.edits += best.edits
    job.measured |= {kind: (size, gauge.ceiling(kind), gauge.start(kind)) for kind, size in best.measured.items()}
    job.details |= best.details | {"calibration_samples": len(root.pricing.calibration.feed)}


def _forms(job: Job, options: AutoOptions) -> Iterator[Form]:
    calibration = Calibration.of(job, options.samples)
    if len(calibration.feed) < FEW_SAMPLES:
        warn(f"There are only {len(calibration.feed)} inputs to calibrate on, so auto can repair little. Give more.")

    def priced(model: nn.Module) -> Pricing:
        return Pricing(model, job, calibration, options.min_width, options.inputs, options.depth)

    yield Form(Trial.of(job.original), root := priced(job.original))
    for trial in shallower(root, job) if options.depth and not job.budget.width else ():
        yield Form(trial, priced(trial.model))


def _best_cut(job: Job, form: Form, root: Pricing, gauge: Gauge) -> Trial:
    """With rounded widths, a second plan counts on the later layers to heal a cut. Validation inputs decide."""
    trials = [first := _cut(job, form, gauge, 0.0)]
    if first.edits == form.trial.edits:
        return first
    if grain(job, gauge) > 1:
        # A time that was just met may be just missed when it is measured again.
        with suppress(OutOfReachError):
            if (second := _cut(job, form, gauge, HEALING)).edits != first.edits:
                trials.append(second)
    return _nearest(job, [_repaired(job, trial, root) for trial in trials], COMPARED_SAMPLES)


def _cut(job: Job, form: Form, gauge: Gauge, healing: float) -> Trial:
    trial = form.trial.copy()
    plan, edits, trial.measured = edits_within(form.pricing, job, gauge, healing)
    for edit in edits:
        trial.apply(edit)
    trial.details |= form.pricing.record(plan)
    return trial


def _repaired(job: Job, trial: Trial, root: Pricing) -> Trial:
    unrepaired = trial.copy()
    with torch.no_grad():
        repair(trial.model, root.graph, trial.origins, root.sampled, root.calibration, root.journal)
    before, after = (_divergence(job, each.model, CHECKED_SAMPLES) for each in (unrepaired, trial))
    if after > before + ROUNDING:
        note("On validation inputs the repair did not help, so it was undone. More calibration data may.")
        return unrepaired
    return trial


def _nearest(job: Job, trials: list[Trial], most: int = MOST_VALIDATION_SAMPLES) -> Trial:
    return min(trials, key=lambda trial: _divergence(job, trial.model, most)) if len(trials) > 1 else trials[0]


def _validation_inputs(job: Job, most: int = MOST_VALIDATION_SAMPLES) -> Iterator[Tensor]:
    feed = job.val if len(job.val) else job.train
    return (inputs for inputs, _ in feed.over(feed.samples.limited(most, job.seed)).batches())


def _divergence(job: Job, model: nn.Module, most: int = MOST_VALIDATION_SAMPLES) -> float:
    pairs = ((infer(model, x), infer(job.original, x)) for x in _validation_inputs(job, most))
    return sum(len(ours) * float(softened_divergence(ours, theirs).nan_to_num(torch.inf)) for ours, theirs in pairs)


def _fresh_shape(job: Job, options: AutoOptions, root: Pricing, gauge: Gauge, best: Trial | None) -> Shape | None:
    allowed = options.fresh and options.depth and not job.protect and not job.budget.width
    if not allowed or job.trainer.remaining < FEWEST_FRESH_STEPS:
        return None
    chain = plain_chain(root.map.ledger.graph)
    with torch.no_grad():
        if chain is None or chain.layers[-1].activations or not isinstance(job.original(job.example.clone()), Tensor):
            return None
    if best:
        same = [infer(best.model, x).argmax(1) == infer(job.original, x).argmax(1) for x in _validation_inputs(job)]
        if torch.cat(same).float().mean() >= FAITHFUL:
            return None
    return largest_shape(job, gauge, options.inputs)


def _contest(job: Job, repaired: Trial | None, shape: Shape) -> Trial:
    """Both are trained, out of the same steps, and the validation data decides."""
    fresh = fresh_network(job, shape, int(job.trainer.remaining * (FRESH_SHARE if repaired else 1)))
    if repaired is None:
        return fresh
    distil(job, repaired, job.trainer.remaining)
    feed = job.val if len(job.val) else job.train
    labels = feed.samples.labels
    scores = {
        name: float(f1_score(labels, predictions(trial.model, feed), labels=labels.unique(), average="macro"))
        for name, trial in (("repaired", repaired), ("fresh", fresh))
    }
    note(f"Macro-F1 on validation data: {scores['repaired']:.3f} repaired, {scores['fresh']:.3f} for a fresh network")
    winner = fresh if scores["fresh"] > scores["repaired"] else repaired
    winner.details["validation_macro_f1"] = scores
    return winner
