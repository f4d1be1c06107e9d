"""The time, memory and accuracy of `auto`, against those of the first release, on all cores.

    python -m benchmarks.auto_speed FOLDER [released|current ...]

FOLDER keeps each run's figures, and a run that is there is not repeated.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import data_folder, print_table

RELEASE = "d7252c9"
MODELS = ("resnet18.a1_in1k", "resnet50.a1_in1k")
SIDES = ("released", "current")


def source_of(side: str, folder: Path) -> Path:
    root = Path(__file__).parent.parent
    if side == "current":
        return root / "src"
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=root, capture_output=True, check=True).stdout
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return folder / "src"


def run(side: str, model: str, folder: Path) -> dict:
    command = [sys.executable, "-m", "prunelab", "prune", f"timm:{model}", "--data", data_folder() / "imagenet-sample"]
    command += ["--keep", "flops=70%", "--round-to", "1", "--threads", str(os.cpu_count()), "--json", "--force"]
    command += ["--out", folder / f"{model}.{side}"]
    environment = os.environ | {"PYTHONPATH": str(source_of(side, folder))}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        found = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    return {"seconds": found["seconds"], "peak_gb": usage.ru_maxrss / 2**20, "accuracy": found["pruned"]["accuracy"]}


def main(folder: Path, sides: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for model in MODELS:
        for side in SIDES:
            file = folder / f"{model}.{side}.json"
            if side in sides and not file.exists():
                file.write_text(json.dumps(run(side, model, folder)))
            if file.exists():
                found = json.loads(file.read_text())
                figures = f"{found['seconds']:.0f}", f"{found['peak_gb']:.1f}", f"{100 * found['accuracy']:.1f}"
                rows.append([model, side, *figures])
    print_table(["Model", "auto", "Seconds", "Peak memory (GB)", "Accuracy"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(SIDES))
