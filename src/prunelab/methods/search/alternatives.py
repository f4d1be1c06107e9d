"""For a model with little to spare: int8 and a smaller input, measured beside the cut that lost much."""

import math
from dataclasses import dataclass
from typing import Any

from prunelab.artifact.quantization import NumberFormat
from prunelab.methods import Candidate, Problem
from prunelab.methods.auto.analysis import AutoOptions
from prunelab.methods.auto.resizing import at_smaller_sizes, shrink
from prunelab.methods.search.rounds import SAME_TIME, Search, Trial
from prunelab.structure.cost import measure_cost
from prunelab.structure.edits.resizing import Shape
from prunelab.support.console import note, quietly
from prunelab.support.errors import PrunelabError

# A result that loses more points than this, on so many validation samples, is set beside the alternatives.
MUCH, JUDGED_SAMPLES = 3.0, 500
# An alternative is better if it is as fast, and loses at most this share as much.
LESS = 0.75
# A smaller input has at most this share of the pixels, and is repaired on so many inputs.
MOST_PIXELS, ADAPTING_SAMPLES = 0.8, 384
# So many are tried, for as long as they lose less and are too slow.
MOST_SIZES = 3


@dataclass(frozen=True)
class Figures:
    """A model's share of the original's time, and its drop on validation data."""

    size: float
    drop: float

    @classmethod
    def of(cls, trial: Trial) -> "Figures":
        return cls(trial.size, trial.drop)

    def is_behind(self, trial: Trial) -> bool:
        return trial.size <= SAME_TIME * self.size and trial.drop <= LESS * self.drop

    def to_dict(self) -> dict[str, Any]:
        return {"speedup": 1 / self.size, "drop_pp": self.drop}


def advice_on(problem: Problem, options: AutoOptions, result: Candidate) -> dict[str, Any]:
    """Return the details to add to a budget's result: `little_to_spare`, if it lost much and something did better."""
    # A user's metric has no points, and a detector is cut for its size.
    if not (result.new_edits and len(problem.val)) or problem.val_metric or problem.criterion:
        return {}
    with quietly():
        search = Search(problem, most_judged=JUDGED_SAMPLES)
        drop, margin = search.drop_of(result)
    if not (drop > MUCH and drop > margin):
        return {}
    note(f"On validation data, {search.judge.metric} drops by {drop:.3g}. Other ways to this speed are measured.")
    int8 = None if problem.given.quantization else int8_alone(search, may_fail=True)
    found = little_to_spare(search, options, Figures(search.size_of(result), drop), int8)
    return {"little_to_spare": found} if found["better"] else {}


def little_to_spare(
    search: Search, options: AutoOptions, cut: Figures, int8: Trial | None, names_int8: bool = False
) -> dict[str, Any]:
    """Record a cut that lost much, and what measures better. With `names_int8`, that need not be as fast to count."""
    better = []
    gains = int8 is not None and SAME_TIME * int8.size < 1 and int8.drop <= LESS * cut.drop
    if int8 and gains and (names_int8 or cut.is_behind(int8)):
        better.append({"name": "int8 alone", "flags": "--precision int8"} | Figures.of(int8).to_dict())
    # With `resize`, the cut has competed with a smaller input already.
    smaller = None if options.resize else _smaller_input(search, cut, int8 if gains else None)
    if smaller:
        better.append(_described(search.root, smaller.candidate) | Figures.of(smaller).to_dict())
    return {"of": search.judge.metric, "cut": cut.to_dict(), "better": better}


def int8_alone(search: Search, may_fail: bool) -> Trial | None:
    """Try the original in int8. If it `may_fail`, a model or a target that has no int8 gives None."""
    problem = search.root
    if may_fail and NumberFormat.INT8 not in problem.target.precisions:
        return None
    try:
        with quietly():
            problem.target.check(problem.given.deployed(), NumberFormat.INT8)
            return search.tried(problem, problem.given, NumberFormat.INT8)
    except PrunelabError as error:
        if not may_fail:
            raise
        note(f"int8 is left out. {error}")
        return None


def pixel_shares(problem: Problem) -> dict[Shape, float]:
    """Return each smaller input that the original can take, from the largest, with its share of the pixels."""
    shapes = at_smaller_sizes(problem, problem.original)
    return {shape: math.prod(shape) / math.prod(problem.train.preprocessing.shape or ()) for shape in shapes}


def shrunk(problem: Problem, shape: Shape) -> Candidate:
    """Return the whole original at a smaller input, repaired in closed form."""
    candidate = problem.given.copy()
    shrink(problem, candidate, shape, ADAPTING_SAMPLES)
    return candidate


def _smaller_input(search: Search, cut: Figures, int8: Trial | None) -> Trial | None:
    """Return the largest input that measures better than the cut: in int8 if that is given, and else in float32."""
    # Time falls more slowly than the pixels do, and by steps, so this only says where to start.
    most = min(MOST_PIXELS, (cut.size / (int8.size if int8 else 1.0)) ** 1.1)
    shapes = [shape for shape, share in pixel_shares(search.root).items() if share <= most]
    precision = NumberFormat.INT8 if int8 else NumberFormat.FLOAT32
    for shape in shapes[:MOST_SIZES]:
        with quietly():
            trial = search.tried(search.root, shrunk(search.root, shape), precision)
        if cut.is_behind(trial):
            return trial
        if trial.drop > LESS * cut.drop:
            break
    return None


def _described(problem: Problem, smaller: Candidate) -> dict[str, Any]:
    """Name a smaller input, with the budget at which `auto` chooses between that and a cut."""
    flops = measure_cost(smaller.model, smaller.data.example).flops
    flags = f"--keep flops={math.ceil(100 * flops / problem.budget.start.flops)}% --set resize=true"
    _, height, width = smaller.data.train.preprocessing.shape or ()
    name = f"an input of {height} x {width}"
    if smaller.quantization:
        return {"name": f"{name} in int8", "flags": f"{flags} --precision int8"}
    return {"name": name, "flags": flags}
