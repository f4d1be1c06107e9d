"""mlp:300 on MNIST, pruned while it trains from scratch, against its control. One seed, one thread each."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import prunelab
from benchmarks.harness import data_folder, print_table

CELLS = [
    ("weights=10%", 10, "percentile", {}),
    ("weights=10%", 10, "percentile", {"timing": "step"}),
    ("weights=10%", 10, "percentile", {"timing": "end"}),
    ("weights=2%", 30, "percentile", {}),
    ("weights=2%", 30, "percentile", {"schedule": "cubic", "timing": 100}),
    ("weights=2%", 30, "class-blind", {}),
    ("weights=2%", 30, "han", {}),
    ("weights=2%", 30, "surgery", {}),
    ("weights=2%", 30, "obd", {}),
]


def row(keep: str, epochs: int, method: str, options: dict) -> list[object]:
    settings = {"method": method, "keep": keep, "epochs": epochs, "options": options, "threads": 1, "quiet": True}
    result = prunelab.prune("mlp:300", data_folder() / "mnist", **settings)
    with tempfile.TemporaryDirectory() as scratch:
        size = sum(file.stat().st_size for file in result.save(Path(scratch, "sparse")).iterdir())
    spelt = " ".join([method, *(f"{name}={value}" for name, value in options.items())])
    validation = result.details["history"][-1]["val_accuracy"]
    scores = (f"{100 * each:.2f}" for each in (validation, result.original.accuracy, result.pruned.accuracy))
    return [
        keep,
        epochs,
        spelt,
        *scores,
        f"{result.delta_accuracy_pp:+.2f}",
        f"{size / (4 * result.pruned.params):.1%}",
    ]


def main() -> None:
    headers = ["Budget", "Epochs", "Method", "Validation, last epoch", "Control", "Pruned", "Δ", "Size on disk"]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        print_table(headers, pool.map(row, *zip(*CELLS, strict=True)))


if __name__ == "__main__":
    main()
