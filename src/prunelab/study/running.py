"""Running a study: checking it, planning its cells, and completing those that its folder lacks."""

from collections import defaultdict
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from prunelab.api.options import Options
from prunelab.api.seeding import require_at_least
from prunelab.data.tables.options import LATEST_RULES, Rules
from prunelab.evaluation.robustness.options import RobustnessOptions
from prunelab.methods import find_method
from prunelab.study.arms import all_arms, check, format_options
from prunelab.study.cell import read_cached
from prunelab.study.dispatch import Dispatcher, time_cells
from prunelab.study.executors import executor_for
from prunelab.study.planning import Choice, Planned, main_cells, search_cells, search_winner
from prunelab.study.results import Index, Results, StudyFolder, is_study
from prunelab.study.sources import Sources
from prunelab.study.study_file import StudyFile, StudyLike
from prunelab.support.console import note, quietly
from prunelab.support.errors import PrunelabError
from prunelab.support.output_paths import require_apart


def run_study(
    study: StudyLike,
    out: str | PathLike[str] | None = None,
    *,
    profile: str | None = None,
    data: str | PathLike[str] | None = None,
    workers: int | None = None,
    ray: str | None = None,
    gpus_per_cell: float | None = None,
    threads: int | None = None,
    device: str | None = None,
    trust_code: bool = False,
    retry_failed: bool = False,
    dry_run: bool = False,
    force: bool = False,
    quiet: bool = False,
) -> Results:
    """Compare methods at equal size and equal training, running only the cells that `out` lacks.

    Args:
        study: A recipe's name, a TOML file, or its keys as a mapping. In a mapping, a model's or a data set's `name`,
            and `val` and `test`, can be the objects that `prune` takes.
        out: The study's folder. Only a dry run can do without it.
        profile: The study's profile to run. By default, its first.
        data: A folder that has the study's files, or other data in the place of its only data set.
        workers: The number of processes; 0 uses this one. By default, one a core or GPU, and 0 for a study of objects.
        ray: The address of a Ray cluster to run the cells on, in the place of `workers`.
        gpus_per_cell: The GPUs that a cell asks Ray for. By default, 1 if the cluster has any.
        threads: CPU threads, divided among the workers. On Ray, those of each cell.
        device: "cpu", "cuda" or "mps". By default, the best present.
        trust_code: Whether the study may run a `file.py:factory`.
        retry_failed: Whether to run the cells that failed before again.
        dry_run: Whether to only check everything and list the cells, writing nothing.
        force: Whether to write in a folder that holds other files.
        quiet: Whether to leave out progress bars and notes.

    Returns:
        Every cell with its record. `write_report(out)` makes a page of them.

    Examples:
        >>> study = dict(models="mlp:16", data="digits", methods="magnitude", budgets="flops=50%", seeds=[0])
        >>> [cell.label for cell, record in run_study(study, dry_run=True)]
        ['unpruned', 'magnitude']
    """
    require_at_least(0, workers=workers)
    require_at_least(1, threads=threads)
    if ray is not None and workers is not None:
        raise PrunelabError("Give `--workers` or `--ray`, not both. Ray runs as many cells as its nodes have room for.")
    if gpus_per_cell is not None and (ray is None or not gpus_per_cell >= 0):
        raise PrunelabError("`--gpus-per-cell` takes a number from 0, and goes with `--ray`.")
    if out is None and not dry_run:
        raise PrunelabError("Name the study's folder with `--out`.")
    folder = None if out is None else StudyFolder(Path(out).expanduser())
    try:
        with quietly(quiet):
            file = StudyFile.open(study)
            if file.objects and workers is None and ray is None:
                # A worker would be sent a copy of them for each cell.
                workers = 0
            plan = _Plan(file, profile, None if data is None else str(data), trust_code, _table_rules(folder))
            if dry_run or folder is None:
                return plan.preview(folder)
            require_apart(folder.path, [file.name if file.text and file.folder else None, *plan.inputs])
            with executor_for(workers, ray, gpus_per_cell, threads, device) as executor, folder.locked(force):
                return plan.run(folder, Dispatcher(folder, executor, retry_failed))
    finally:
        read_cached.cache_clear()


def _table_rules(folder: StudyFolder | None) -> Rules:
    """Return the rules for reading tables. A study keeps those that it began with, so its cells stay comparable."""
    return folder.index().table_rules if folder and is_study(folder.path) else LATEST_RULES


def _require_one_edition(folder: StudyFolder, planned: list[Planned]) -> None:
    """Refuse to add cells of a method that has changed since the folder's other cells of it were made."""
    cells = [(find_method(task.method), folder.record(cell.key)) for cell, task in planned if task.kind == "prune"]
    unfinished = {method.name for method, record in cells if record is None}
    for method, record in cells:
        if method.name in unfinished and record and record.measured and record.edition != method.edition:
            raise PrunelabError(
                f"The cells of {method.name} in {folder.path} are from a release in which it gave other results, so "
                "new ones could not be compared with them. Run the study in a new folder with `--out`."
            )


class _Plan:
    """A study's cells. Making it checks the whole file, with every profile, and the chosen profile's inputs."""

    def __init__(self, file: StudyFile, profile: str | None, data: str | None, trust_code: bool, rules: Rules) -> None:
        self._rules = rules
        profile = file.profile(profile)
        for each in dict.fromkeys([profile, *file.profiles]):
            check(file.spec(each), partial(file.at, each))
        self._spec, at = file.spec(profile), partial(file.at, profile)
        self._title = (self._spec.title or Path(file.name).stem) + (f" ({profile})" if profile else "")
        arms = all_arms(self._spec, at)
        self._settings = Sources(self._spec, at, file, data, trust_code, rules).settings()
        self._arms = [arms[self._spec.models.index(setting.entry)] for setting in self._settings]
        for setting, its_arms in zip(self._settings, self._arms, strict=True):
            target = setting.target
            if target:
                with at("target"):
                    for arm in its_arms:
                        cut: dict[str, Any] = {"method": arm.method.name, "keep": arm.keep, "options": arm.options}
                        Options(**cut, target=target.name, precision=arm.precision).check_budget()
        self._searches = [list(search_cells(self._spec, setting)) for setting in self._settings]
        self._searched = [each for cells in self._searches for each in cells]

    @property
    def inputs(self) -> list[str | None]:
        """The names of all that the study reads."""
        models = [model for setting in self._settings for model in setting.models.values()]
        data = [setting.data for setting in self._settings]
        return [
            *(name for model in models for name in (model.name, model.weights, model.base)),
            *(name for each in data for name in (each.path, each.val, each.test, *each.robustness)),
        ]

    def run(self, folder: StudyFolder, dispatcher: Dispatcher) -> Results:
        if self._searched:
            if any(folder.record(cell.key) is None for cell, _ in self._searched):
                folder.write_index(self._index([], []))
            dispatcher.complete(self._searched)
        choices = [search_winner(self._spec, cells, dispatcher.records) if cells else {} for cells in self._searches]
        by_setting = self._main(choices)
        planned, index = list(chain(*by_setting)), self._index(by_setting, choices)
        _require_one_edition(folder, planned)
        for setting, choice in index.winners.items():
            note(f"The search for {setting} chose {choice}")
        folder.write_index(index)
        dispatcher.complete(planned, partial(self._twins, folder, by_setting, choices))
        if self._spec.latency:
            time_cells(folder, planned, dispatcher.records, self._spec.latency_options)
        return folder.results(index, dispatcher.ran)

    def preview(self, folder: StudyFolder | None) -> Results:
        """List the cells without running any. Until a search has run, the later ones are as without it."""
        records = folder.results(self._index([], [])).records if folder else {}
        finished = [cells if all(cell.key in records for cell, _ in cells) else [] for cells in self._searches]
        choices = [search_winner(self._spec, cells, records) if cells else {} for cells in finished]
        index = self._index(self._main(choices), choices)
        return folder.results(index) if folder else Results(index, {})

    def _main(self, choices: list[Choice]) -> list[list[Planned]]:
        each = zip(self._settings, self._arms, choices, strict=True)
        return [list(main_cells(self._spec, setting, arms, choice)) for setting, arms, choice in each]

    def _twins(self, folder: StudyFolder, planned: list[list[Planned]], choices: list[Choice]) -> dict[str, list[str]]:
        """Return, for each cell, the keys that it would have with the benchmarks of the folder's other cells."""
        stored = {
            (tuple(task["data"].get("robustness", ())), RobustnessOptions(**task.get("robustness_options", {})))
            for task in folder.stored_tasks()
            if task
        }
        twins: dict[str, list[str]] = defaultdict(list)
        for setting, arms, choice, own in zip(self._settings, self._arms, choices, planned, strict=True):
            # Without labels, a benchmark needs the original's answers, which a pruned cell's model does not have.
            for benchmarks, options in sorted(stored, key=repr) if setting.learns_from_labels else ():
                spec = self._spec.model_copy(update={"robustness_options": options})
                others = main_cells(spec, setting.with_benchmarks(benchmarks), arms, choice)
                for (cell, _), (other, _) in zip(own, others, strict=True):
                    if other.key != cell.key:
                        twins[cell.key].append(other.key)
        return twins

    def _index(self, planned: list[list[Planned]], choices: list[Choice]) -> Index:
        chosen = zip(self._settings, choices, strict=False)
        return Index(
            title=self._title,
            table_rules=self._rules,
            from_scratch=self._spec.baseline.from_scratch,
            winners={setting.label(): format_options(choice) for setting, choice in chosen if choice},
            cells=tuple(cell for cell, _ in chain(self._searched, *planned)),
            **self._spec.model_dump(include={"description", "compute", "metric", "interval", "tolerance"}),
        )
