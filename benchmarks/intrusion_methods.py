"""ids-small on iot-devices: the trained model, then each method with 15 epochs. Three seeds, one thread each."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from statistics import mean

import prunelab
from benchmarks.harness import data_folder, print_table

SEEDS = (0, 1, 2)
EPOCHS = 15
WIDTH_METHODS = ("thinet", "admm-joint", "dais", "iterative-theseus")
CELLS = [
    *((method, "params=50%") for method in (*WIDTH_METHODS, "bert-theseus")),
    *((method, "width=25%") for method in (*WIDTH_METHODS, "magnitude", "random", "recreation")),
]
SETTINGS = {"epochs": EPOCHS, "threads": 1, "quiet": True, "training": {"keep_best": False}}


def trained(seed: int) -> tuple[prunelab.Artifact, dict]:
    data = prunelab.load_data(data_folder() / "packets/iot-devices.csv.gz", use="addresses", seed=seed)
    result = prunelab.train("ids-small", data, seed=seed, **SETTINGS)
    return result.artifact, result.to_dict()


def pruned(model: prunelab.Artifact, method: str, keep: str, seed: int) -> dict:
    data = data_folder() / "packets/iot-devices.csv.gz"
    result = prunelab.prune(model, data, method=method, keep=keep, seed=seed, **SETTINGS).to_dict()
    return result["pruned"] | {"seconds": result["seconds"], "collapsed": result["collapsed"]}


def row(name: str, keep: str, runs: list[dict], reference: float) -> list[str]:
    score = mean(run["macro_f1"] for run in runs)
    each = ", ".join(f"{run['macro_f1']:.3f}" + " (collapsed)" * run["collapsed"] for run in runs)
    nonzero, seconds = (mean(run[key] for run in runs) for key in ("nonzero_params", "seconds"))
    return [name, keep, f"{nonzero:,.0f}", f"{score:.3f}", f"{score - reference:+.3f}", each, f"{seconds:.0f}"]


def main() -> None:
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        models, originals = zip(*pool.map(trained, SEEDS), strict=True)
        runs = {cell: [pool.submit(pruned, models[seed], *cell, seed) for seed in SEEDS] for cell in CELLS}
        reference = mean(run["macro_f1"] for run in originals)
        rows = [row(*cell, [run.result() for run in runs[cell]], reference) for cell in CELLS]
    print_table(
        ["Method", "Budget", "Non-zero parameters", "Macro-F1", "Change", "By seed", "Seconds"],
        [row("unpruned", "", list(originals), reference), *rows],
    )


if __name__ == "__main__":
    main()
