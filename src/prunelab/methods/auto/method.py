"""Price every kind of cut in loss for each unit of cost, make the cheapest, repair in closed form, then distil."""

from contextlib import suppress
from dataclasses import replace

from prunelab.evaluation.measurement import predictions
from prunelab.evaluation.offsets import macro_f1
from prunelab.methods import Candidate, Problem, register
from prunelab.methods.auto.analysis import AutoOptions
from prunelab.methods.auto.cutting import DepthVariant, best_cut, depth_variants, nearness_scores
from prunelab.methods.auto.distilling import distil
from prunelab.methods.fresh.method import afforded_steps, is_plain_mlp, largest_fresh, train_fresh
from prunelab.methods.fresh.network import MlpShape
from prunelab.methods.fresh.rows import add_class_offsets, takes_rows
from prunelab.methods.meters import MOST_TRIES, Meters
from prunelab.methods.precision import at_precision
from prunelab.methods.width.narrowing import APPLIES_TO
from prunelab.support.console import note
from prunelab.support.errors import OutOfReachError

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
    repairs_itself=True,
    picks_widths=True,
    quantises_alone=True,
    paces_itself=True,
    keeps_stock=True,
    edition=2,
)
def auto(problem: Problem, options: AutoOptions) -> Candidate:
    """Cut blocks, channels and inputs by one measure of loss, repair in closed form, then distil. The default."""
    return Auto(options)(problem)


class Auto:
    """The method for one original. Its cuts are priced once, however many budgets a search then asks for."""

    def __init__(self, options: AutoOptions) -> None:
        self._options = options
        self._variants: list[DepthVariant] = []

    def __call__(self, problem: Problem) -> Candidate:
        if not problem.budget.limits:
            return distil(problem, at_precision(problem, problem.given.copy()))
        meters = Meters(problem)
        self._variants = self._variants or depth_variants(problem, self._options, meters)
        best: Candidate | None
        try:
            cut = self._confirmed(problem, meters)
        except OutOfReachError:
            shape = self._fresh_shape(problem, meters, None)
            best = _fresh(problem, meters, shape) if shape else None
            if best is None:
                raise
        else:
            shape = self._fresh_shape(problem, meters, cut)
            best = _better_of_cut_and_fresh(problem, meters, cut, shape) if shape else _distilled(problem, cut)
        best.details["calibration_samples"] = len(self._variants[0].cuts.calibration.feed)
        return meters.with_final_sizes(at_precision(problem, best))

    def _confirmed(self, problem: Problem, meters: Meters) -> Candidate:
        """Return the best cut. If a fresh timing misses the budget, it is made again before any step is spent."""

        def cut() -> Candidate:
            return at_precision(problem, best_cut(problem, self._variants, self._options, meters))

        best = cut()
        with suppress(OutOfReachError):
            for misses in range(MOST_TRIES - 1):
                if meters.confirm(best):
                    # The miss may have come from a slow spell of the machine.
                    if misses and meters.loosen():
                        note("That model is much faster than was asked, so one between the two is tried.")
                        between = cut()
                        best = between if meters.confirm(between) else best
                    break
                note("Timed afresh, the export misses the budget. A smaller model is tried.")
                best = cut()
        return best

    def _fresh_shape(self, problem: Problem, meters: Meters, cut: Candidate | None) -> MlpShape | None:
        """Return the shape of a fresh network that is worth trying beside the cut, if there is one."""
        options = self._options
        is_allowed = options.fresh and options.depth and not problem.protect and not problem.budget.width
        trainer = problem.trainer
        has_steps = trainer.trains if trainer.allowance else trainer.remaining >= FEWEST_FRESH_STEPS
        if not (is_allowed and has_steps and problem.given.data.has_classes):
            return None
        if not is_plain_mlp(problem, self._variants[0].cuts.analysis.graph):
            return None
        # A rare class of rows counts for much, and hardly shows in how often two models agree.
        if (
            cut
            and not takes_rows(problem)
            and not problem.criterion
            and nearness_scores(problem, [cut.model])[0].accuracy >= FAITHFUL
        ):
            return None
        return largest_fresh(problem, meters, options.inputs)


def _distilled(problem: Problem, cut: Candidate) -> Candidate:
    """Distil the cut at its own input size."""
    own = problem.at_size_of(cut)
    distil(own, cut)
    problem.trainer.diverged = own.trainer.diverged
    if own is not problem:
        note(f"The input shrinks to {' x '.join(map(str, own.train.preprocessing.shape or ()))}.")
    return cut


def _fresh(problem: Problem, meters: Meters, shape: MlpShape) -> Candidate | None:
    """Train a fresh network with all that is left, unless that is too little."""
    steps = afforded_steps(problem, shape)
    return train_fresh(problem, meters, shape, steps) if steps else None


def _better_of_cut_and_fresh(problem: Problem, meters: Meters, cut: Candidate, shape: MlpShape) -> Candidate:
    """Train both out of the same steps, and let the validation data decide."""
    distilling = problem.trainer.part(1 - FRESH_SHARE)
    distil(replace(problem, trainer=distilling), cut)
    training = problem.trainer.part(1)
    fresh = _fresh(replace(problem, trainer=training), meters, shape)
    if fresh is None:
        return distil(problem, cut)
    if takes_rows(problem):
        add_class_offsets(problem, cut.model)
    pair = {"repaired": cut.model, "fresh": fresh.model}
    criterion = problem.criterion
    if criterion:
        key, title = criterion.name, criterion.title
        scores = {name: float(criterion.passes(model, problem.val).float().mean()) for name, model in pair.items()}
    else:
        key, title = "macro_f1", "Macro-F1"
        feed = problem.held_out
        labels = feed.samples.labels.numpy()
        scores = {name: macro_f1(labels, predictions(model, feed).numpy()) for name, model in pair.items()}
    note(f"{title} on validation data: {scores['repaired']:.3f} repaired, {scores['fresh']:.3f} for a fresh network")
    winner = fresh if scores["fresh"] > scores["repaired"] else cut
    problem.trainer.diverged = (training if winner is fresh else distilling).diverged
    winner.details[f"validation_{key}"] = scores
    return winner
