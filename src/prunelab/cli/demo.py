from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from prunelab.cli import printing
from prunelab.cli.flags import Common
from prunelab.cli.frontier import show_frontier
from prunelab.cli.report import show_answers
from prunelab.support.console import note
from prunelab.support.errors import PrunelabError

FOLDER = Path("prunelab-demo")
# At the digits' own 8 x 8 pixels, a network's time is mostly the runtime's.
SIDE, EPOCHS = 16, 8
POINTS, STEPS, CALIBRATION_SAMPLES = 3, 280, 256


def demo(
    *,
    out: Annotated[Path | None, Option(help=f"For the report and the models. Default: {FOLDER}.")] = None,
    study: Annotated[bool, Option("--study", help="Compare three methods over three seeds instead.")] = False,
    force: Annotated[bool, Option("--force", help="Write in an existing folder.")] = False,
    common: Common,
) -> None:
    """Train a ResNet-20 on the embedded digits, find its frontier, and write the report."""
    from prunelab.api.frontier_folder import is_frontier
    from prunelab.artifact.folder import claimed
    from prunelab.study.results import is_study

    folder = (out or FOLDER).expanduser().absolute()
    with claimed(folder, force or (out is None and (is_study(folder) or is_frontier(folder)))):
        result = (_study if study else _frontier)(folder, force, common)
    printing.show(result, common.json, printing.pruning if study else show_frontier)
    if study and not common.json:
        typer.echo()
        show_answers(result)
    printing.exit_if_collapsed(result["collapsed"])


def _frontier(folder: Path, force: bool, common: Common) -> dict[str, Any]:
    """Run the default demo. Its folder is also an artifact: the fastest model within a point on validation data."""
    from prunelab.api.frontier import frontier
    from prunelab.api.load_model import load_model
    from prunelab.api.train import train
    from prunelab.data import load_data
    from prunelab.report import write_report

    data, settings = load_data("digits"), common.settings()
    model = load_model("resnet20", data, input_shape=[SIDE], seed=common.seed)
    original = train(model, data, epochs=EPOCHS, training={"batch_size": 32}, **settings).artifact
    # A smaller input would only undo the enlargement, which no user's model has to give.
    options = {"samples": CALIBRATION_SAMPLES, "resize": False}
    found = frontier(original, data, points=POINTS, steps=STEPS, options=options, **settings)
    if not found.points:
        raise PrunelabError("The demo found no model that is faster than its original.")
    kept = ([each for each in found.points if each.validation_drop <= 1] or found.points[:1])[-1]
    kept.artifact.save(folder, force=True)
    note(f"Saved {found.save(folder, force=True)}")
    listed = {key: value for key, value in found.to_dict().items() if key in ("points", "baselines", "chosen_by")}
    return kept.artifact.manifest.measurements | listed | write_report(folder, force=force).to_dict()


def _study(folder: Path, force: bool, common: Common) -> dict[str, Any]:
    from prunelab.api.frontier_folder import INDEX
    from prunelab.artifact import load
    from prunelab.report import write_report
    from prunelab.study import run_study
    from prunelab.study.results import StudyFolder
    from prunelab.study.study_file import RECIPES, StudyFile

    study = dict(StudyFile.open(RECIPES.with_name("demo.toml")).content)
    study["seeds"] = [common.seed + seed for seed in study["seeds"]]
    results = run_study(study, folder, threads=common.threads, device=common.device, force=True)
    # The first, and not the best: the test split chooses nothing.
    cell, record = next(each for each in results if each[0].kind == "prune")
    if not record.measured:
        raise PrunelabError(f"The demo's first pruning failed. {record.message}")
    artifact = load(StudyFolder(folder).model(cell.key))
    note(f"Saved {artifact.save(folder, force=True)}")
    # An earlier demo's frontier would take the study's place in the report.
    (folder / INDEX).unlink(missing_ok=True)
    return artifact.manifest.measurements | write_report(folder, force=force).to_dict()
