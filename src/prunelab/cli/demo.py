from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from prunelab.cli import printing
from prunelab.cli.flags import Common
from prunelab.cli.report import show_answers
from prunelab.console import note
from prunelab.errors import PrunelabError

FOLDER = Path("prunelab-demo")


def demo(
    *,
    out: Annotated[
        Path | None, Option(help=f"For the study, its report and a pruned model. Default: {FOLDER}.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Write in an existing folder.")] = False,
    common: Common,
) -> None:
    """Run a small study on the embedded digits, and write its report."""
    from prunelab.artifact import load
    from prunelab.artifact.folder import claimed
    from prunelab.report import write_report
    from prunelab.study import run_study
    from prunelab.study.folder import StudyFolder, is_study
    from prunelab.study.study_file import RECIPES, StudyFile

    folder = (out or FOLDER).expanduser().absolute()
    with claimed(folder, force or (out is None and is_study(folder))):
        study = dict(StudyFile.open(RECIPES.with_name("demo.toml")).content)
        study["seeds"] = [common.seed + seed for seed in study["seeds"]]
        results = run_study(study, folder, threads=common.threads, device=common.device, force=True)
        # The first, and not the best: the test split chooses nothing.
        cell, record = next(each for each in results if each[0].kind == "prune")
        if not record.measured:
            raise PrunelabError(f"The demo's first pruning failed. {record.message}")
        artifact = load(StudyFolder(folder).model(cell.key))
        note(f"Saved {artifact.save(folder, force=True)}")
        result = artifact.manifest.measurements | write_report(folder, force=force).to_dict()
    printing.show(result, common.json, printing.pruning)
    if not common.json:
        typer.echo()
        show_answers(result)
    printing.exit_if_collapsed(result["collapsed"])
