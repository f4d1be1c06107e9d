"""What `frontier` tries: rounds from each given model towards collapse. And its choice among the trials."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from prunelab.artifact.quantization import NumberFormat
from prunelab.methods import Candidate, Problem
from prunelab.methods.auto.analysis import AutoOptions
from prunelab.methods.auto.resizing import at_smaller_sizes, shrink, why_not_resized
from prunelab.methods.search.rounds import Search, Trial
from prunelab.support.console import note

# Two times within this factor are one time.
SAME_TIME = 1.05
# A point that another matches in less time fills a gap only if it is this far from its neighbours.
LEAST_GAP = 1.2
# A model that has lost this share of the original's score has collapsed.
COLLAPSE = 1 / 3
# The share of its time that a round leaves: at first with steps and without, and at the least and the most.
TRAINED_SHARE, UNTRAINED_SHARE = 0.55, 0.8
LEAST_SHARE, MOST_SHARE = 0.35, 0.92
# A given model with at most this share of the original's FLOPs has less to spare, and its first round leaves more.
SMALL, SMALL_SHARE = 1 / 8, 2 / 3
# Each round gets so many times the steps of the one before, since its steps are cheaper and it needs more, up to this
# multiple of the first's.
STEPS_GROWTH, MOST_GROWTH = 2, 8
# A given model gets no more rounds once another's point is as accurate, and so many times faster.
OUTCLASSED = 1.5
# The baselines' shares of the original's side, and the inputs on which they are repaired.
SMALLER_SIDES = (0.75, 0.5)
BASELINE_SAMPLES = 384


@dataclass
class Branch:
    """The rounds from one given model. `last` is in float32, and `point` is that at its faster precision."""

    problem: Problem
    last: Candidate
    point: Trial
    precisions: Sequence[NumberFormat]
    share: float
    rounds: int = 0
    is_open: bool = True


@dataclass(frozen=True)
class Swept:
    """What a sweep found. The first of `baselines` is the original, and a baseline can also be a point."""

    points: list[Trial]
    baselines: dict[str, Trial]
    metric: str


class Sweep:
    """The search for points at any of `precisions`. The first problem has the original, and the steps."""

    def __init__(self, problems: Sequence[Problem], options: AutoOptions, precisions: Sequence[NumberFormat]) -> None:
        self._problems = problems
        self._root = problems[0]
        self._options = options
        self._precisions = precisions
        self._search = Search(self._root)
        self._limit = COLLAPSE * abs(self._search.judge.baseline)
        self._baselines: dict[str, Trial] = {}

    def run(self, count: int) -> Swept:
        branches = self._branches()
        total = count + max(len(self._leading(branches)) - 1, 0)
        if self._options.resize:
            self._smaller_inputs(branches[0])
        started = time.monotonic()
        for number in range(total):
            leading = self._leading(branches)
            if not leading:
                break
            branch = min(leading, key=lambda branch: branch.rounds)
            steps = self._steps(branch, number, total)
            # The drops that the rounds aim at double up to half the collapse, so most points are near the original.
            news = self._advance(branch, steps, self._limit / 2 ** (total - number))
            done = number + 1
            left = timedelta(seconds=round((time.monotonic() - started) * (total - done) / done))
            outlook = f" About {left} left." if done < total else ""
            note(f"Round {done} of {total}: {news}.{outlook}")
        wanted = (each for each in self._search.trials if each.candidate.precision in self._precisions)
        usable = [each for each in wanted if each.drop <= self._limit and each.size * SAME_TIME < 1]
        return Swept(chosen(usable, count), self._baselines, self._search.judge.metric)

    def _leading(self, branches: list[Branch]) -> list[Branch]:
        return [branch for branch in branches if branch.is_open and not self._is_outclassed(branch)]

    def _steps(self, branch: Branch, number: int, total: int) -> int:
        """Return a round's steps. A small given model gets as many in its first round as the original does later."""
        smaller = 1 / min(self._share_of_flops(branch.point.source), 1)
        weights = [min(smaller * STEPS_GROWTH**later, MOST_GROWTH) for later in range(number, total)]
        return round(self._root.trainer.remaining * weights[0] / sum(weights))

    def _share_of_flops(self, source: int) -> float:
        return max(self._problems[source].budget.start.flops, 1) / max(self._root.budget.start.flops, 1)

    def _branches(self) -> list[Branch]:
        """Measure the given models, also in int8. The most accurate teaches, if its outputs hold for all inputs."""
        search = self._search
        floats = [
            search.judged(problem.given, search.size_of(problem.given), source)
            for source, problem in enumerate(self._problems)
        ]
        best = self._problems[min(floats, key=lambda point: point.drop).source].teacher
        share = TRAINED_SHARE if self._root.trainer.remaining else UNTRAINED_SHARE
        branches = []
        self._baselines["original"] = floats[0]
        for given, problem in zip(floats, self._problems, strict=True):
            first = max(share, SMALL_SHARE) if self._share_of_flops(given.source) <= SMALL else share
            taught = replace(problem, teacher=best) if best.storable else problem
            branch = Branch(taught, problem.given, given, self._precisions, first)
            if NumberFormat.INT8 in self._precisions and not problem.given.quantization:
                plain = search.tried(problem, problem.given, [NumberFormat.INT8], given.source)
                self._baselines.setdefault(NumberFormat.INT8.value, plain)
                if plain.size * SAME_TIME < given.size:
                    branch.point, branch.precisions = plain, [NumberFormat.INT8]
                elif NumberFormat.FLOAT32 in self._precisions:
                    branch.precisions = [NumberFormat.FLOAT32]
            branches.append(branch)
        return branches

    def _smaller_inputs(self, branch: Branch) -> None:
        """Add the baselines that only shrink the input."""
        problem = branch.problem
        sizes = at_smaller_sizes(problem, problem.original)
        if not sizes:
            note(why_not_resized(problem))
            return
        values = math.prod(problem.train.preprocessing.shape or ())
        shares = {shape: math.prod(shape) / values for shape in sizes}
        nearest = (min(sizes, key=lambda shape: abs(math.log(shares[shape] / side**2))) for side in SMALLER_SIDES)
        for shape in dict.fromkeys(nearest):
            candidate = problem.given.copy()
            shrink(problem, candidate, shape, BASELINE_SAMPLES)
            self._baselines[f"input-{shape[1]}x{shape[2]}"] = self._at_precisions(candidate, branch)

    def _advance(self, branch: Branch, steps: int, aim: float) -> str:
        """Make one more round, choose the next one's share so that its drop is near its aim, and say how it went."""
        branch.rounds += 1
        precision = branch.point.candidate.precision
        cut = self._search.cut_further(branch.problem, self._options, branch.last, branch.share, steps, precision)
        point = self._at_precisions(cut, branch) if cut else None
        if cut is None or point is None or not point.drop <= self._limit:
            branch.is_open = branch.share < MOST_SHARE
            branch.share = min(math.sqrt(branch.share), MOST_SHARE)
            return "no cut gets that far" if cut is None else "the model collapsed, and is dropped"
        if point.drop < aim / 2:
            branch.share = max(branch.share**1.3, LEAST_SHARE)
        elif point.drop - point.margin > aim:
            branch.share = min(branch.share**0.6, MOST_SHARE)
        branch.last, branch.point = cut, point
        change = f"{self._search.judge.metric} changes by {-point.drop:+z.3g}"
        return f"{1 / point.size:.3g}x faster, and {change} on validation data"

    def _at_precisions(self, candidate: Candidate, branch: Branch) -> Trial:
        return self._search.tried(branch.problem, candidate, branch.precisions, branch.point.source)

    def _is_outclassed(self, branch: Branch) -> bool:
        own = branch.point
        others = (each for each in self._search.trials if each.source != own.source)
        return any(OUTCLASSED * each.size <= own.size and each.drop <= own.drop + each.margin for each in others)


def chosen(candidates: Sequence[Trial], count: int) -> list[Trial]:
    """Choose at most `count` points of the Pareto front, slowest first, spread evenly in the logarithm of time.

    If the front has too few, those follow that are behind it by less than the validation data can show.
    """
    leading: list[Trial] = []
    for point in sorted(candidates, key=lambda each: (each.size, each.drop)):
        if not leading or point.drop < leading[-1].drop:
            # Of two that take the same time, the more accurate stays.
            leading = [each for each in leading if point.size > SAME_TIME * each.size] + [point]
    while len(leading) > count:
        inner = range(1, len(leading) - 1)
        del leading[min(inner, key=lambda place: leading[place + 1].size / leading[place - 1].size, default=0)]

    def gap(point: Trial) -> float:
        return min(abs(math.log(point.size / each.size)) for each in leading)

    near = [p for p in candidates if not any(q.size < p.size and q.drop + p.margin <= p.drop for q in candidates)]
    while near and len(leading) < count:
        farthest = max(near, key=gap)
        if gap(farthest) < math.log(LEAST_GAP):
            break
        leading.append(farthest)
    return sorted(leading, key=lambda each: -each.size)
