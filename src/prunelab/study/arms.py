"""A study's arms: each method with one choice of options and one budget. All is checked here that needs no file."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeAlias

from prunelab.artifact.quantization import NumberFormat
from prunelab.evaluation.robustness.options import parse_requests
from prunelab.intrusion.calibration import parse_rate
from prunelab.methods import Method, find_method
from prunelab.methods.budget import Budget
from prunelab.study.study_file import BY_CLASS, MethodEntry, ModelEntry, Spec
from prunelab.support.errors import PrunelabError, unknown, validated
from prunelab.tasks.registry import find_task
from prunelab.training import TrainingOptions

MOST_CELLS = 100_000
RESERVED_LABELS = ("unpruned", "control")

# `with at("methods", 0):` puts that place in the study file before the message of an error.
At: TypeAlias = Callable[..., AbstractContextManager[None]]


@dataclass(frozen=True)
class Arm:
    """A method with its options and budget. Arms with one `label` make a curve; `variant` is its grid's values."""

    label: str
    budget: str
    method: Method
    entry: MethodEntry
    options: dict[str, Any]
    variant: dict[str, Any]
    keep: tuple[str, ...]
    repair: bool = False
    precision: NumberFormat = NumberFormat.FLOAT32


def combinations(grid: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    require_few_cells(math.prod(map(len, grid.values())))
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def require_few_cells(count: int) -> None:
    if count > MOST_CELLS:
        raise PrunelabError(f"The study has {count:,} cells or more, and the limit is {MOST_CELLS:,}. Split it.")


def format_options(values: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return ",".join(map(text, value))
        return str(value).lower() if isinstance(value, bool) else str(value)

    return " ".join(f"{name}={text(value)}" for name, value in values.items())


def _arms_of(spec: Spec, model: ModelEntry, at: At) -> list[Arm]:
    budgets = spec.budgets if model.budgets is None else model.budgets
    arms: list[Arm] = []
    for number, entry in enumerate(spec.methods):
        with at("methods", number, "name"):
            method = find_method(entry.name)
        for key in ("options", "grid"):
            for name in getattr(entry, key):
                with at("methods", number, key, name):
                    method.require_option(name)
        with at("methods", number):
            _require_fair(spec, entry, method)
            for arm in _arms_by_repair_and_precision(spec, entry, method, budgets):
                require_few_cells(len(arms) * len(spec.seeds))
                arms.append(arm)
            for (label, budget), count in Counter((arm.label, arm.budget) for arm in arms).items():
                if count > 1 or label in RESERVED_LABELS:
                    raise PrunelabError(f"Two rows would be called {label} at {budget}. Give each its own label.")
    return arms


def all_arms(spec: Spec, at: At) -> list[list[Arm]]:
    """Return each model's arms. They are counted as they are made, so too large a study is refused at once."""
    search = spec.search
    searched = math.prod(map(len, search.grid.values())) * len(search.seeds or [0]) if search else 0
    found, cells = [], 0
    for model in spec.models:
        found.append(_arms_of(spec, model, at))
        cells += ((len(found[-1]) + 2) * len(spec.seeds) + searched) * len(model.data or spec.data)
        require_few_cells(cells)
    return found


def check(spec: Spec, at: At) -> None:
    owners: list[tuple[tuple[str | int, ...], Any]] = [((), spec)]
    owners += [((key, n), each) for key in ("models", "methods", "data") for n, each in enumerate(getattr(spec, key))]
    for place, owner in owners:
        for number, budget in enumerate(getattr(owner, "budgets", None) or ()):
            with at(*place, "budgets", number):
                Budget.parse(budget)
        for number, benchmark in enumerate(getattr(owner, "robustness", ())):
            with at(*place, "robustness", number):
                parse_requests(benchmark)
    for place, owner in owners:
        with at(*place, "task"):
            find_task(getattr(owner, "task", None))
    all_arms(spec, at)
    for name, values in spec.search.grid.items() if spec.search else ():
        with at("search", "grid", name):
            if name not in ("model", *TrainingOptions.model_fields):
                raise unknown("setting to search", name, ["model", *TrainingOptions.model_fields])
            if name == "model" and (len(spec.models) > 1 or not all(isinstance(value, str) for value in values)):
                raise PrunelabError("List the names of models, which take the place of the study's only one.")
            for value in values if name != "model" else ():
                validated(TrainingOptions, {name: value}, "training setting")
    with at("false_alarms"):
        rate = parse_rate(spec.false_alarms, "false_alarms")
    with at("metric"):
        if spec.metric == "detection_rate" and not rate:
            raise PrunelabError('Detection is compared at one false-alarm rate. Add false_alarms = "1%".')
        if spec.search and spec.metric not in BY_CLASS:
            raise PrunelabError(f"A search trains classifiers, and chooses by {' or '.join(BY_CLASS)}.")
    with at("baseline"):
        if spec.baseline.from_scratch and spec.baseline.model_fields_set != {"from_scratch"}:
            raise PrunelabError("From scratch, the baseline is trained as the methods are. Leave out its own settings.")


def _arms_by_repair_and_precision(
    spec: Spec, entry: MethodEntry, method: Method, shared: tuple[tuple[str, ...], ...]
) -> Iterator[Arm]:
    """Yield the method's arms with and without the repair, and at each precision, as far as those are asked for."""
    if any(entry.repair):
        method.check_repair()
    # A control that trains from scratch stays one, unless its own entry says otherwise.
    repairs = (entry.repair or ((False,) if method.from_scratch else spec.repair)) if method.takes_repair else (False,)
    for repair, precision in product(dict.fromkeys(repairs), dict.fromkeys(entry.precision or spec.precision)):
        for arm in _arms(entry, method, shared, only_quantises=precision.is_quantised and method.quantises_alone):
            label = f"{arm.label} + repair" if repair else arm.label
            if precision.is_quantised:
                label += f" in {precision}"
            yield replace(arm, label=label, repair=repair, precision=precision)


def _arms(
    entry: MethodEntry, method: Method, shared: tuple[tuple[str, ...], ...], only_quantises: bool
) -> Iterator[Arm]:
    for values in combinations(entry.grid):
        options = validated(method.options, entry.options | values, f"{method.name} option")
        # Options that set the size themselves, in the place of a budget.
        sizing = {
            name: value
            for name, value in (entry.options | values).items()
            if validated(method.options, {name: value}, f"{method.name} option").sets_size
        }
        variant = {name: value for name, value in values.items() if name not in sizing}
        named = {} if entry.label else {name: value for name, value in entry.options.items() if name not in sizing}
        label = f"{entry.label or method.name} {format_options(named | variant)}".strip()
        # Without the defaults, so that a cell keeps its key when a method gains an option.
        settings = options.model_dump(mode="json", exclude_defaults=True)
        if sizing:
            yield Arm(label, format_options(sizing), method, entry, settings, variant, ())
            continue
        budgets = [Budget.parse(budget) for budget in (shared if entry.budgets is None else entry.budgets)]
        taken = [limits for limits in budgets if all(limit.kind in method.budgets for limit in limits)]
        if not budgets and only_quantises:
            yield Arm(label, "its own size", method, entry, settings, variant, ())
            continue
        if not budgets:
            raise PrunelabError('Say what should remain, as in budgets = ["flops=50%"].')
        for limits in budgets if entry.budgets or not taken else ():
            method.check(limits)
        for limits in taken:
            keep = tuple(limit.text for limit in limits)
            yield Arm(label, " ".join(keep), method, entry, settings, variant, keep)


def _require_fair(spec: Spec, entry: MethodEntry, method: Method) -> None:
    method.check_recovery(entry.recovery or spec.recovery, spec.protect)
    if spec.compute == "equal" and (entry.length() or entry.training.batch_size):
        raise PrunelabError(
            "Every method gets the study's steps and batch size. To give this one its own, set "
            'compute = "published"; the report then marks the comparison as unequal.'
        )
    if (method.must_train or spec.baseline.from_scratch) and not any((entry.length() or spec.length()).values()):
        raise PrunelabError(f"{method.name} has to train here. Give the study steps or epochs.")
    if spec.baseline.from_scratch and (entry.recovery or spec.recovery or "labels") != "labels":
        raise PrunelabError("From scratch there is no trained original to learn from. Leave out recovery.")
    if spec.baseline.from_scratch and any(entry.repair):
        raise PrunelabError("From scratch there is no trained original to refit to. Leave out repair.")
    if spec.baseline.from_scratch and not (method.from_scratch or "weights" in method.budgets):
        raise PrunelabError(f"{method.name} needs a trained model, so it cannot run with baseline.from_scratch.")
