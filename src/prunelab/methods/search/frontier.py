"""What `frontier` tries: rounds from each given model towards collapse. And its choice among the trials."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta

from prunelab.artifact.quantization import NumberFormat
from prunelab.methods import Problem
from prunelab.methods.auto.analysis import AutoOptions
from prunelab.methods.auto.resizing import why_not_resized
from prunelab.methods.search.alternatives import pixel_shares, shrunk
from prunelab.methods.search.rounds import SAME_TIME, Cutter, Search, Trial
from prunelab.support.console import note

# The drops, in points, at which users choose. The step across each is halved while it is wider than this factor.
DROPS, WIDEST_STEP = (1, 3), 1.4
# A frontier trains for so many times as long as one cut does by default.
LONGER = 4
# Two points within this factor in time are at one place.
SAME_PLACE = 1.1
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
# The baselines' shares of the original's side.
SMALLER_SIDES = (0.75, 0.5)


@dataclass
class Branch:
    """The rounds from one given model, at its faster precision. `points` starts with that model, and gets faster."""

    problem: Problem
    points: list[Trial]
    precision: NumberFormat
    # The share of the last point's time that the next is to have.
    share: float
    rounds: int = 0
    is_open: bool = True
    # The points after which a round has looked for another already.
    looked_after: set[Trial] = field(default_factory=set)

    @property
    def point(self) -> Trial:
        return self.points[-1]


@dataclass(frozen=True)
class Swept:
    """What a sweep found. The first of `baselines` is the original, and a baseline can also be a point."""

    points: list[Trial]
    baselines: dict[str, Trial]
    metric: str
    # `DROPS` in the metric's units.
    drops: Sequence[float]

    def without_repeats(self, sizes: Mapping[Trial, float]) -> list[Trial]:
        """Choose among the points again, with the sizes that a longer timing gave them and the baselines."""
        timed = {replace(each, size=size): each for each, size in sizes.items()}
        points = [new for new, old in timed.items() if old in self.points and new.size < 1]
        baselines = [new for new, old in timed.items() if old in self.baselines.values()]
        return [timed[each] for each in chosen(points, len(points), baselines, self.drops)]


class Sweep:
    """The search for points at any of `precisions`. The first problem has the original, and the steps."""

    def __init__(self, problems: Sequence[Problem], options: AutoOptions, precisions: Sequence[NumberFormat]) -> None:
        self._problems = problems
        self._root = problems[0]
        self._options = options
        self._precisions = precisions
        self._search = Search(self._root)
        self._limit = COLLAPSE * abs(self._search.judge.baseline)
        # A user's metric has units of its own, so a point is a hundredth of the original's score.
        point = abs(self._search.judge.baseline) / 100 if self._root.val_metric else 1
        self._drops = [point * drop for drop in DROPS]
        self._baselines: dict[str, Trial] = {}
        self._trials: list[Trial] = []

    def run(self, count: int) -> Swept:
        self._root.trainer.stretch(LONGER)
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
            branch.rounds += 1
            training, place = self._training(branch, number, total), self._wide_step(branch)
            if place is None:
                # The drops that the rounds aim at double up to half the collapse, so most points are near the original.
                news = self._advance(branch, training, self._limit / 2 ** (total - number))
            else:
                news = self._halve(branch, training, place)
            done = number + 1
            left = timedelta(seconds=round((time.monotonic() - started) * (total - done) / done))
            outlook = f" About {left} left." if done < total else ""
            note(f"Round {done} of {total}: {news}.{outlook}")
        wanted = (each for each in self._trials if each.candidate.number_format in self._precisions)
        usable = [each for each in wanted if each.drop <= self._limit and each.size * SAME_TIME < 1]
        points = chosen(usable, count, list(self._baselines.values()), self._drops)
        return Swept(points, self._baselines, self._search.judge.metric, self._drops)

    def _leading(self, branches: list[Branch]) -> list[Branch]:
        return [branch for branch in branches if self._has_work(branch) and not self._is_outclassed(branch)]

    def _has_work(self, branch: Branch) -> bool:
        return branch.is_open or self._wide_step(branch) is not None

    def _training(self, branch: Branch, number: int, total: int) -> float:
        """Return a round's share of what is left. A small given model starts with the original's later shares."""
        if self._root.trainer.allowance:
            # Seconds buy a cheaper model more steps by themselves.
            return 1 / (total - number)
        smaller = 1 / min(self._share_of_flops(branch.point.source), 1)
        weights = [min(smaller * STEPS_GROWTH**later, MOST_GROWTH) for later in range(number, total)]
        return weights[0] / sum(weights)

    def _share_of_flops(self, source: int) -> float:
        return max(self._problems[source].budget.start.flops, 1) / max(self._root.budget.start.flops, 1)

    def _branches(self) -> list[Branch]:
        """Measure the given models, also in int8. The most accurate teaches, if its outputs hold for all inputs."""
        search = self._search
        floats = [
            self._kept(search.measured(problem.given, problem.given.with_fields(quantization=None)), source)
            for source, problem in enumerate(self._problems)
        ]
        best = self._problems[min(floats, key=lambda point: point.drop).source].teacher
        share = TRAINED_SHARE if self._root.trainer.trains else UNTRAINED_SHARE
        branches = []
        self._baselines["original"] = floats[0]
        for given, problem in zip(floats, self._problems, strict=True):
            first = max(share, SMALL_SHARE) if self._share_of_flops(given.source) <= SMALL else share
            taught = replace(problem, teacher=best) if best.storable else problem
            own = problem.given.number_format
            precision = own if own in self._precisions else self._precisions[0]
            branch = Branch(taught, [given], precision, first)
            if NumberFormat.INT8 in self._precisions and not problem.given.quantization:
                plain = self._kept(search.tried(problem, problem.given, NumberFormat.INT8), given.source)
                self._baselines.setdefault(NumberFormat.INT8.value, plain)
                if plain.size * SAME_TIME < given.size:
                    branch.points, branch.precision = [plain], NumberFormat.INT8
            branches.append(branch)
        return branches

    def _smaller_inputs(self, branch: Branch) -> None:
        """Add the baselines that only shrink the input."""
        shares = pixel_shares(branch.problem)
        if not shares:
            note(why_not_resized(branch.problem))
            return
        nearest = (min(shares, key=lambda shape: abs(math.log(shares[shape] / side**2))) for side in SMALLER_SIDES)
        for shape in dict.fromkeys(nearest):
            trial = self._search.tried(branch.problem, shrunk(branch.problem, shape), branch.precision)
            self._baselines[f"input-{shape[1]}x{shape[2]}"] = self._kept(trial, 0)

    def _wide_step(self, branch: Branch) -> int | None:
        """Return the place of the point after which one of the drops is passed in the widest step, if that is wide."""
        points, widths = branch.points, dict[int, float]()
        for drop in self._drops:
            place = max((place for place, point in enumerate(points) if point.drop <= drop), default=len(points))
            if place + 1 < len(points) and points[place] not in branch.looked_after:
                widths[place] = points[place].size / points[place + 1].size
        return max((place for place in widths if widths[place] > WIDEST_STEP), key=widths.__getitem__, default=None)

    def _halve(self, branch: Branch, training: float, place: int) -> str:
        """Make a point half way from this one to the next, and say how it went."""
        slower, faster = branch.points[place : place + 2]
        point = self._round(branch, slower, math.sqrt(faster.size / slower.size), training)
        if point and SAME_TIME * faster.size < point.size < slower.size / SAME_TIME:
            branch.points.insert(place + 1, point)
        else:
            branch.looked_after.add(slower)
        return self._news(point)

    def _advance(self, branch: Branch, training: float, aim: float) -> str:
        """Make a faster point, choose the next one's share so that its drop is near its aim, and say how it went."""
        point = self._round(branch, branch.point, branch.share, training)
        if point is None or not point.drop <= self._limit:
            branch.is_open = branch.share < MOST_SHARE
            branch.share = min(math.sqrt(branch.share), MOST_SHARE)
            return self._news(point)
        if point.drop < aim / 2:
            branch.share = max(branch.share**1.3, LEAST_SHARE)
        elif point.drop - point.margin > aim:
            branch.share = min(branch.share**0.6, MOST_SHARE)
        branch.points.append(point)
        return self._news(point)

    def _round(self, branch: Branch, start: Trial, share: float, training: float) -> Trial | None:
        search, problem = self._search, branch.problem
        options = self._options.model_copy(update={"resize": self._may_shrink(problem, start)})
        cut = Cutter(search, problem, options, start.unrounded, branch.precision).cut(share)
        point = cut and search.tried(problem, cut, branch.precision, training)
        return self._kept(point, start.source) if point and not point.candidate.diverged else None

    def _may_shrink(self, problem: Problem, start: Trial) -> bool:
        """Return whether the round after `start` may shrink the input.

        Training wins back what a detector loses by a cut, and little of what it loses by a smaller input. So where
        that alone has cost much, the input stays until the first of the drops is passed.
        """
        if problem.teacher.storable or not self._options.resize:
            return self._options.resize
        smaller = [each for name, each in self._baselines.items() if name.startswith("input-")]
        return start.drop > self._drops[0] or any(each.drop <= self._drops[-1] for each in smaller)

    def _news(self, point: Trial | None) -> str:
        if point is None:
            return "no cut gets that far"
        if not point.drop <= self._limit:
            return "the model collapsed, and is dropped"
        change = f"{self._search.judge.metric} changes by {-point.drop:+z.3g}"
        return f"{1 / point.size:.3g}x faster, and {change} on validation data"

    def _kept(self, trial: Trial, source: int) -> Trial:
        trial.source = source
        self._trials.append(trial)
        return trial

    def _is_outclassed(self, branch: Branch) -> bool:
        own = branch.point
        others = (each for each in self._trials if each.source != own.source)
        return any(OUTCLASSED * each.size <= own.size and each.drop <= own.drop + each.margin for each in others)


def chosen(
    candidates: Sequence[Trial], count: int, baselines: Sequence[Trial] = (), drops: Sequence[float] = ()
) -> list[Trial]:
    """Choose at most `count` points of the Pareto front, slowest first, spread evenly in the logarithm of time.

    The fastest within each of `drops` are the last to go. If the front has too few, those follow that are behind it
    by less than the validation data can show. None is behind a baseline.
    """

    def is_behind(point: Trial, other: Trial) -> bool:
        return other is not point and other.size <= point.size and other.drop <= point.drop

    candidates = [each for each in candidates if not any(is_behind(each, baseline) for baseline in baselines)]
    leading: list[Trial] = []
    for point in sorted(candidates, key=lambda each: (each.size, each.drop)):
        if not leading or point.drop < leading[-1].drop:
            # Of two at one place, the more accurate stays.
            leading = [each for each in leading if point.size > SAME_PLACE * each.size] + [point]
    answers = [next((each for each in leading if each.drop <= drop), None) for drop in drops]

    def worth(place: int) -> tuple[bool, float, int]:
        """Rank a point by being an answer, and then by the gap that it would leave. The two ends leave the widest."""
        is_end = place in (0, len(leading) - 1)
        gap = math.inf if is_end else leading[place + 1].size / leading[place - 1].size
        return leading[place] in answers, gap, place

    while len(leading) > count:
        del leading[min(range(len(leading)), key=worth)]

    def gap(point: Trial) -> float:
        return min(abs(math.log(point.size / each.size)) for each in leading)

    near = [p for p in candidates if not any(q.size < p.size and q.drop + p.margin <= p.drop for q in candidates)]
    # A baseline is shown anyway.
    near = [each for each in near if each not in baselines]
    while near and len(leading) < count:
        farthest = max(near, key=gap)
        if gap(farthest) < math.log(LEAST_GAP):
            break
        leading.append(farthest)
    return sorted(leading, key=lambda each: -each.size)
