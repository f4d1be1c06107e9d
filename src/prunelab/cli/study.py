from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from prunelab.cli import printing
from prunelab.cli.flags import Common
from prunelab.cli.report import show_answers
from prunelab.support.errors import PrunelabError


def list_recipes(*, common: Common) -> None:
    """List the recipes that come with prunelab."""
    from prunelab.study.study_file import StudyFile, recipe_names

    def in_words(found: dict[str, Any]) -> None:
        rows = [[each["name"], ", ".join(each["profiles"]), each["description"]] for each in found["recipes"]]
        printing.table(["Recipe", "Profiles", "What it runs"], rows)
        typer.echo("\n`prunelab study show NAME > mine.toml` copies one to edit.")

    files = map(StudyFile.open, recipe_names())
    recipes = [{"name": f.name, "profiles": list(f.profiles), "description": f.content["description"]} for f in files]
    printing.show({"recipes": recipes}, common.json, in_words)


def show(name: Annotated[str, Argument(metavar="NAME", help="A recipe.")], *, common: Common) -> None:
    """Print a recipe's TOML."""
    from prunelab.study.study_file import StudyFile

    file = StudyFile.open(name)
    printing.show(dict(file.content), common.json, lambda _: typer.echo(file.text, nl=False))


@dataclass(frozen=True)
class RunFlags:
    out: Annotated[Path | None, Option(help="The study's folder. Cells that it has are not run again.")] = None
    profile: Annotated[str | None, Option(help="Default: the first in the file; for a recipe, laptop.")] = None
    data: Annotated[str | None, Option(help="The folder with the study's files, or other data to use.")] = None
    workers: Annotated[int | None, Option(help="Processes. Default: one a core or GPU. 0 uses this one.")] = None
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run the cells on this Ray cluster.")] = None
    gpus_per_cell: Annotated[float | None, Option(help="On Ray. Default: 1 if the cluster has any.")] = None
    dry_run: Annotated[bool, Option("--dry-run", help="Check everything and list the cells.")] = False
    retry_failed: Annotated[bool, Option("--retry-failed", help="Also run the cells that failed before.")] = False
    trust_code: Annotated[bool, Option("--trust-code", help="Let the study run a file.py:factory.")] = False
    force: Annotated[bool, Option("--force", help="Write in a folder that holds other files.")] = False


def run(
    study: Annotated[str, Argument(metavar="NAME_OR_FILE", help="A recipe, or a TOML file.")],
    *,
    flags: RunFlags,
    common: Common,
) -> None:
    """Run a study's missing cells, and write its report."""
    from prunelab.report import write_report
    from prunelab.study import run_study

    if common.seed:
        raise PrunelabError("A study's seeds are in its file, as seeds = [0, 1, 2]. Leave out --seed.")
    results = run_study(study, threads=common.threads, device=common.device, **asdict(flags))
    if flags.dry_run or flags.out is None:
        printing.show(results.to_dict(), common.json, _list_cells)
    else:
        report = write_report(flags.out, force=flags.force)
        printing.show(results.to_dict() | report.to_dict(), common.json, show_answers)
        pruned = [record for cell, record in results if cell.kind == "prune"]
        if all(record.status == "failed" for record in pruned):
            raise PrunelabError(f"Every method failed. The first: {pruned[0].message}")


def _list_cells(found: dict[str, Any]) -> None:
    keys = ("kind", "setting", "label", "budget", "seed", "status")
    rows = [[str(cell[key]) for key in keys] for cell in found["cells"]]
    printing.table(["Kind", "Model and data", "Method", "Budget", "Seed", "Status"], rows)
    typer.echo(f"\n{len(rows):,} cells, of which {found['counts'].get('missing', 0):,} are to run.")
