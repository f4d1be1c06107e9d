"""The flowers' tables and picture, from one timing of all the files."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from benchmarks.frontier.files import Scored, kept
from benchmarks.frontier.frontiers import ALONE, TOGETHER, cost_of
from benchmarks.harness import print_table, time_files
from prunelab.report.figures import Charts, Mark

RIVALS = ("Smaller inputs", "Torch-Pruning", "Smaller networks")
DROPS = (1, 3)
# The picture leaves out what has lost more points than this.
DEEPEST_SHOWN = 12


def summarise(folder: Path) -> None:
    models = kept(folder / "files")
    timings = time_files([folder / "files" / each.file for each in models], seconds=0.5)
    times = {each: timing.median for each, timing in zip(models, timings, strict=True)}
    (original,) = (each for each in models if each.series == "original")
    speedups = {each: times[original] / times[each] for each in models}
    print_table(
        ["Series", "Model", "Accuracy", "Time (ms)", "Speed-up"],
        (
            [each.series, each.label, f"{each.accuracy:.1f}", f"{times[each]:.3g}", f"{speedups[each]:.3g}x"]
            for each in sorted(models, key=lambda each: (each.series, speedups[each]))
        ),
    )

    def fastest(series: str, drop: int) -> float:
        """The original stands in where nothing is within the drop."""
        within = (each for each in models if each.series == series and each.accuracy >= original.accuracy - drop)
        return max(map(speedups.get, within), default=1.0)

    present = {each.series for each in models}
    made, rivals = ([name for name in names if name in present] for names in ([*ALONE, TOGETHER], RIVALS))
    rows = {name: [fastest(name, drop) for drop in DROPS] for name in [*made, *rivals]}
    rows["The seeds' mean"] = list(map(fmean, zip(*(rows[name] for name in made if name in ALONE), strict=True)))
    costs = {name: "{seconds:.0f} s, {peak_gb:.1f} GB".format(**cost_of(folder, name)) for name in made}
    print_table(
        ["Fastest within", *(f"{drop} points" for drop in DROPS), "Cost"],
        ([name, *(f"{each:.3g}x" for each in row), costs.get(name, "")] for name, row in rows.items()),
    )
    (folder / "flowers.svg").write_text(_picture(models, times, original), encoding="utf-8")


def _picture(models: Sequence[Scored], times: dict[Scored, float], original: Scored) -> str:
    def marks(series: str, name: str = "") -> list[Mark]:
        shown = (each for each in models if each.series == series and each.accuracy > original.accuracy - DEEPEST_SHOWN)
        return [Mark(times[each], each.accuracy, (each.accuracy,) * 2, name) for each in sorted(shown, key=times.get)]

    series = {"prunelab, from three models": marks(TOGETHER), "prunelab, from ResNet-18": marks(ALONE[0])}
    series |= {name: marks(name) for name in RIVALS} | {"The original": marks("original")}
    series = {name: each for name, each in series.items() if each}
    return Charts(list(series)).marked("flowers", "", series, "Time (ms)", "Accuracy (%)").svg
