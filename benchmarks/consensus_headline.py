"""The Consensus paper's headline: ResNet-56 with 78.8% fewer FLOPs. It writes its results into the recipe's page.

Each arm gets the same steps. An arm that is done is not run again, and one that was stopped resumes.
"""

import argparse
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import prunelab
from benchmarks.harness import ROOT, machine, named_model, table_of, write_between
from prunelab.support.files import write_text

KEEP, MOST_EPOCHS, BATCH = "flops=21.2%", 25, 64
# Pons et al. 2024 lose so many points at this size, with 200 epochs after each block.
PUBLISHED_DROP = 0.66
ARMS = {
    "auto": {},
    "consensus": {"method": "consensus", "repair": True},
    "random-blocks": {"method": "random-blocks", "repair": True},
}
ROBUSTNESS = {"robustness": ["fgsm", "corruptions"], "robustness_options": {"corruption_limit": 500}}
PAGE = ROOT / "docs/recipes/consensus.md"


def run(folder: Path, arm: str, epochs: int) -> None:
    """Prune by one arm and measure it, or only measure if it is "original"."""
    figures = folder / f"{arm}.json"
    if figures.exists():
        return
    model, data = named_model("resnet56")
    found = {}
    if arm in ARMS:
        path, checkpoint = folder / arm, folder / f"{arm}.checkpoint"
        if not path.exists():
            request = {"keep": KEEP, "epochs": epochs, "training": {"batch_size": BATCH}} | ARMS[arm]
            # The saved model is measured below, so that a stop there loses no training.
            prunelab.prune(model, data, checkpoint=checkpoint, limit=64, **request).save(path)
            shutil.rmtree(checkpoint)
        model = prunelab.load(path)
        found = {key: model.manifest.measurements[key] for key in ("steps", "seconds", "flops_reduction_pct")}
    measured = prunelab.evaluate(model, data, **ROBUSTNESS)
    shares = {"accuracy": measured.accuracy} | measured.robustness
    write_text(figures, json.dumps(found | {name: 100 * share for name, share in shares.items()}))


def title(arm: str) -> str:
    return "The original" if arm == "original" else f"`{arm}`" + " with the repair" * ("repair" in ARMS[arm])


def table(done: dict[str, dict], epochs: int) -> str:
    rows = []
    for arm in ("original", *ARMS):
        if arm not in done:
            rows.append([title(arm), "Not run", "", "", "", "", ""])
            continue
        found = done[arm]
        scores = [f"{found['accuracy']:.2f}", f"{found['fgsm']:.1f}", f"{found['corruptions']:.1f}"]
        costs = ["", "", ""]
        if arm in ARMS:
            costs = [f"{found['flops_reduction_pct']:.1f}%", f"{found['steps']:,}", f"{found['seconds'] / 60:.0f}"]
        rows.append([title(arm), *scores, *costs])
    headers = ["Model", "Accuracy", "`fgsm`", "`corruptions`", "Fewer FLOPs", "Steps", "Minutes"]
    return f"{table_of(headers, rows)}\n\nEach method had {epochs} epochs and one seed, on {machine()}."


def claim(done: dict[str, dict], epochs: int) -> str:
    """The cells "Here" and "Verdict" of the table of claims."""
    changes = {arm: round(done[arm]["accuracy"] - done["original"]["accuracy"], 2) for arm in ARMS if arm in done}
    here = ", ".join(f"{change:+.2f} for {title(arm)}".replace("-", "−", change < 0) for arm, change in changes.items())
    reached = [title(arm) for arm, change in changes.items() if change >= -PUBLISHED_DROP]
    verdict = f"Reached by {' and '.join(reached)}" if reached else "Not reached"
    return f"{here} | {verdict} in {epochs} epochs in all"


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.consensus_headline", description=__doc__)
    parser.add_argument("arms", nargs="*", metavar="ARM", help=f"Any of {', '.join(ARMS)}. By default all.")
    parser.add_argument("--epochs", type=int, default=MOST_EPOCHS, choices=range(1, MOST_EPOCHS + 1), metavar="N")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/consensus-headline", help="Keeps the work.")
    asked = parser.parse_args(words)
    if not set(asked.arms) <= set(ARMS):
        parser.error(f"The arms are {', '.join(ARMS)}.")
    folder = asked.folder / f"{asked.epochs}-epochs"
    folder.mkdir(parents=True, exist_ok=True)
    run(folder, "original", asked.epochs)
    for arm in asked.arms or ARMS:
        run(folder, arm, asked.epochs)
        done = {file.stem: json.loads(file.read_text()) for file in folder.glob("*.json")}
        write_between(PAGE, "headline", f"\n\n{table(done, asked.epochs)}\n\n")
        write_between(PAGE, "claim", claim(done, asked.epochs))
        print(table(done, asked.epochs), flush=True)


if __name__ == "__main__":
    main()
