"""Stores artifacts, a study, a frontier and a probe's timings with the prunelab that is imported, and what they gave.

    python -m tests.released.record tests/released/NAME

Run it once for each release, and never again for that folder. The data has what a later release may read in another
way: row numbers, times, addresses, capitals, copies and transparency.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import prunelab
from tests.packets import packet_lines, write_lines

ARTIFACTS = {"flows": "flows.csv", "packets": "packets.csv", "drawings": "drawings", "copies": "copies.npz"}
STUDY = {
    "models": "mlp:6",
    "data": ["flows.csv", "copies.npz"],
    "seeds": [0],
    "baseline": {"epochs": 20},
    "methods": ["magnitude"],
    "budgets": "flops=70%",
}


def write_data(folder):
    """The same files each time."""
    draw, rows = np.random.RandomState(0), ["id,ts,srcip,Proto,bytes,rate,label"]
    for number in range(400):
        is_attack = draw.rand() < 0.4
        source, protocol = f"10.0.{int(draw.rand() < 0.2 + 0.6 * is_attack)}.7", draw.choice(["TCP", "Udp"])
        size, rate = np.exp(5 + draw.randn() + is_attack), draw.randn() + is_attack
        label = "Attack" if is_attack else "Benign"
        rows.append(f"{number},{1_700_000_000 + 9 * number},{source},{protocol},{size:.0f},{rate:.3f},{label}")
    write_lines(folder / "flows.csv", rows)
    write_lines(folder / "packets.csv", packet_lines({"Benign": 40, "Scan": 40}))
    for number in range(40):
        pixels = draw.randint(0, 200, (4, 4, 4), np.uint8) + np.uint8([55 * (number % 2), 0, 0, 0])
        (folder / "drawings" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / "drawings" / "ab"[number % 2] / f"{number}.png")
    inputs, labels = draw.randn(60, 5).astype(np.float32), draw.randint(0, 2, 60)
    np.savez(folder / "copies.npz", x=np.tile(inputs, (3, 1)), y=np.tile(labels, 3))


def results_of(artifact, data):
    measured, predictions = prunelab.evaluate(artifact, data, quiet=True), list(prunelab.predict(artifact, data))[:40]
    return {
        "confusion_matrix": measured.to_dict()["confusion_matrix"],
        "sizes": [measured.flops, measured.params],
        "labels": [each.label for each in predictions],
        "confidences": [round(each.confidence, 5) for each in predictions],
    }


def main(folder):
    data = Path(tempfile.mkdtemp())
    write_data(data)
    os.chdir(data)
    made = {}
    for name, source in ARTIFACTS.items():
        trained = prunelab.train("mlp:4" if name == "packets" else "mlp:12", source, steps=300).artifact
        prunelab.prune(trained, source, method="magnitude", keep="params=70%").save(folder / name)
        made[name] = source
    # Its cells record their paths, which should be relative.
    prunelab.run_study(STUDY, "study", workers=0)
    shutil.move("study", folder / "study")
    if hasattr(prunelab, "frontier"):
        settings = {"false_alarms": "20%", "unfamiliar": "20%", "precision": "int8"}
        prunelab.prune(folder / "flows", "flows.csv", **settings).save(folder / "detector")
        made["detector"] = "flows.csv"
        base = prunelab.train("mlp:48,48", "flows.csv", steps=300).artifact
        found = prunelab.frontier(base, "flows.csv", out=folder / "frontier", points=2)
        made |= {f"frontier/{point.name}": "flows.csv" for point in found.baselines + found.points}
        kit = prunelab.probe(folder / "frontier" / found.baselines[0].name, data / "kit")
        subprocess.run([sys.executable, kit.script, "--seconds", "0.05", "--out", folder / "timings.json"], check=True)
    expected = {
        "artifacts": {name: {"data": source, **results_of(folder / name, source)} for name, source in made.items()},
        "answers": {
            name: prunelab.write_report(folder / name, data / f"report of {name}").answers
            for name in ("study", "frontier")
            if (folder / name).exists()
        },
    }
    if (folder / "timings.json").exists():
        original, target = folder / "frontier" / found.baselines[0].name, folder / "timings.json"
        expected["probe"] = {"model": f"frontier/{original.name}"}
        expected["probe"]["latency_ms"] = prunelab.evaluate(
            original, "flows.csv", latency=True, target=target
        ).latency_ms
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
