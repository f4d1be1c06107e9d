"""From a study to its cells: first those of the search, then the rest, which use its winner."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from prunelab.study.arms import Arm, combinations, format_options
from prunelab.study.cell import CellTask
from prunelab.study.results import Cell, Record
from prunelab.study.sources import Setting
from prunelab.study.study_file import Spec
from prunelab.support.errors import PrunelabError

Planned = tuple[Cell, CellTask]
# One value for each setting in the search's grid.
Choice = dict[str, Any]


def search_cells(spec: Spec, setting: Setting) -> Iterator[Planned]:
    if spec.search is None:
        return
    for choice in combinations(spec.search.grid):
        for seed in spec.search.seeds or spec.seeds[:1]:
            task = CellTask(
                kind="search",
                model=setting.models[choice.get("model", setting.entry.name)],
                data=setting.search_data,
                seed=seed,
                training=_training(spec.training, spec.baseline.training, choice),
                **spec.model_dump(include={"train_limit", "benign", "false_alarms"}),
                **_length(spec.search.length(), spec.baseline.length(), spec.length()),
            )
            yield _planned(task, setting.label(), format_options(choice), variant=choice)


def search_winner(spec: Spec, searched: list[Planned], records: Mapping[str, Record]) -> Choice:
    """Return the choice with the best mean on validation data; of equals, the first."""
    by_choice: dict[str, list[tuple[Cell, Record]]] = defaultdict(list)
    for cell, _ in searched:
        by_choice[cell.label].append((cell, records[cell.key]))
    sound = [runs for runs in by_choice.values() if all(record.status == "done" for _, record in runs)]
    if not sound:
        cell = searched[0][0]
        raise PrunelabError(
            f"Every choice in the search for {cell.setting} failed or collapsed. The first, {cell.label}: "
            f"{records[cell.key].message}"
        )
    return max(sound, key=lambda runs: fmean(record.measurement[spec.metric] for _, record in runs))[0][0].variant


def main_cells(spec: Spec, setting: Setting, arms: list[Arm], choice: Choice) -> Iterator[Planned]:
    """Yield each seed's baseline, its control if there is one, and a cell for each arm."""
    scratch, label = spec.baseline.from_scratch, setting.label(choice.get("model"))
    timing = spec.latency_options.model_dump(include={"batch", "threads"})
    for seed in spec.seeds:
        shared: dict[str, Any] = {
            "model": setting.models[choice.get("model", setting.entry.name)],
            "data": setting.data,
            "seed": seed,
            "from_scratch": scratch,
            **spec.model_dump(include={"benign", "false_alarms", "limit", "train_limit"}),
            "robustness_options": spec.robustness_options.model_dump(exclude_defaults=True),
        }
        baseline = CellTask(
            kind="baseline",
            as_given=not setting.learns_from_labels,
            training=_training(spec.training, spec.baseline.training, choice),
            baselines=("tree", "boosting") * spec.baselines,
            **shared,
            **_length(spec.length() if scratch else spec.baseline.length()),
        )
        yield _planned(baseline, label, "unpruned")
        shared["parent"] = baseline.key
        if any(spec.length().values()) and not scratch and setting.learns_from_labels:
            training = _training(spec.training, choice)
            control = CellTask(kind="control", training=training, **shared, **_length(spec.length()))
            yield _planned(control, label, "control")
        for arm in arms:
            recovery = arm.entry.recovery or spec.recovery
            task = CellTask(
                kind="prune",
                method=arm.method.name,
                keep=arm.keep,
                options=arm.options,
                recovery=recovery or (arm.method.recovery if setting.learns_from_labels else "distill"),
                repair=arm.repair,
                target=setting.target,
                precision=arm.precision,
                protect=spec.protect,
                baselines=("tree",) * spec.baselines,
                latency_options=timing if "latency=" in arm.budget else {},
                per_phase=spec.compute == "published",
                training=_training(spec.training, choice, arm.entry.training),
                **shared,
                **_length(arm.entry.length(), spec.length()),
            )
            sparse = "weights" in arm.method.budgets
            yield _planned(task, label, arm.label, budget=arm.budget, variant=arm.variant, sparse=sparse)


def _planned(task: CellTask, setting: str, label: str, **more: Any) -> Planned:
    cell = Cell(key=task.key, kind=task.kind, setting=setting, label=label, seed=task.seed, method=task.method, **more)
    return cell, task


def _length(*choices: dict[str, int]) -> dict[str, Any]:
    """Return the first that gives steps or epochs."""
    return next(filter(None, choices), {})


def _training(*layers: BaseModel | Mapping[str, Any]) -> dict[str, Any]:
    """Merge training settings, with later layers over earlier ones."""
    given = [layer.model_dump(exclude_none=True) if isinstance(layer, BaseModel) else layer for layer in layers]
    return {name: value for layer in given for name, value in layer.items() if name != "model"}
