"""write_report()"""

import base64
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import jinja2

from prunelab.artifact import is_artifact
from prunelab.errors import PrunelabError, explained, unknown
from prunelab.files import write_text
from prunelab.report.figures import Charts, Figure
from prunelab.report.one_artifact import artifact_results
from prunelab.report.section import Section
from prunelab.report.sections import accuracy, answer, record, robustness, sparsity, speed, structure
from prunelab.report.tables import Table
from prunelab.study import Results
from prunelab.study.folder import StudyFolder, is_study
from prunelab.study.rows import Contest
from prunelab.study.spec import IntervalKind

PAGE = "report.html"
# Lists the tables and figures that were written, so that the next report removes only its own.
LISTING = ".report-files"
SECTIONS = (
    accuracy.accuracy,
    accuracy.f1,
    robustness.robustness,
    speed.speed,
    accuracy.pruning_time,
    structure.what_went,
    sparsity.while_training,
    accuracy.classes,
)
INTERVALS = {"t": "Student's t", "normal": "1.96σ/√n"}


@dataclass(frozen=True)
class Report:
    """`files` are its tables and figures."""

    path: Path
    answers: list[str]
    cautions: list[str]
    files: list[Path]

    def to_dict(self) -> dict[str, Any]:
        files = list(map(str, self.files))
        return {"report": str(self.path), "answers": self.answers, "cautions": self.cautions, "files": files}


def write_report(
    folder: str | PathLike[str], out: str | PathLike[str] | None = None, *, interval: str | None = None
) -> Report:
    """Write report.html, tables/ and figures/ for a study or an artifact: in its own folder, or in `out`."""
    source = Path(folder).expanduser()
    destination = source if out is None else Path(out).expanduser()
    results = _results(source, interval)
    with explained(f"Cannot make a report of {source}", "Its results may be damaged."):
        contests = Contest.all_of(results)
        answers = [text for contest in contests for text in answer.answers(contest)]
        chapters = _chapters(results, contests)
    cautions = record.cautions(results)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("prunelab.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    page = environment.get_template("report.html.j2").render(
        index=results.index,
        answers=answers,
        cautions=cautions,
        chapters=chapters,
        seeds=len({cell.seed for cell in results.index.cells if cell.kind != "search"}),
        interval=INTERVALS[results.index.interval],
    )
    files = _write_files(destination, [item for _, found in chapters for section in found for item in section.items])
    write_text(destination / PAGE, page)
    return Report(destination / PAGE, answers, cautions, files)


def _results(folder: Path, interval: str | None) -> Results:
    if interval not in (None, *get_args(IntervalKind)):
        raise unknown("interval", str(interval), get_args(IntervalKind))
    if not is_study(folder) and not is_artifact(folder):
        raise PrunelabError(f"{folder} is neither a study's folder nor an artifact. Give the --out of either.")
    results = StudyFolder(folder).results() if is_study(folder) else artifact_results(folder)
    return replace(results, index=results.index.model_copy(update={"interval": interval or results.index.interval}))


def _chapters(results: Results, contests: list[Contest]) -> list[tuple[str, list[Section]]]:
    """With several contests, each has a heading, and its files a number."""
    charts, chapters = Charts([cell.label for cell in results.index.cells if cell.kind == "prune"]), []
    for number, contest in enumerate(contests, 1):
        found = [*answer.ranking(contest), *(section for make in SECTIONS for section in make(contest, charts))]
        if len(contests) > 1:
            found = [Section(s.title, [replace(i, name=f"{number}-{i.name}") for i in s.items]) for s in found]
        chapters.append((contest.name if len(contests) > 1 else "", found))
    return [*chapters, ("", [*record.search(results), *record.problems(results)])]


def _write_files(folder: Path, items: list[Table | Figure]) -> list[Path]:
    texts = {}
    for item in items:
        if isinstance(item, Figure):
            texts[f"figures/{item.name}.svg"] = item.svg
        else:
            forms = {"csv": item.csv(), "md": item.markdown(), "tex": item.latex()}
            texts |= {f"tables/{item.name}.{suffix}": text for suffix, text in forms.items()}
    for name, text in texts.items():
        write_text(folder / name, text)
    if (folder / LISTING).is_file():
        stale = set((folder / LISTING).read_text(encoding="utf-8").split()) - texts.keys()
        for file in [*folder.glob("figures/*"), *folder.glob("tables/*")]:
            if file.relative_to(folder).as_posix() in stale:
                file.unlink()
    write_text(folder / LISTING, "\n".join(texts))
    return [folder / name for name in texts]
