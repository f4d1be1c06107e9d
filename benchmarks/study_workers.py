"""A study of small models with one single-threaded worker and with two, each as a whole command."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import print_table, race

STUDY = """
models = ["mlp:256,128", "mlp:512"]
data = "digits"
seeds = [0, 1, 2, 3, 4, 5]
baseline = { epochs = 60 }
epochs = 60
methods = ["magnitude", "thinet", "random", "recreation"]
budgets = ["flops=50%", "flops=20%"]
"""


def run(workers: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "study.toml")).write_text(STUDY)
        flags = ["--out", f"{folder}/out", "--workers", str(workers), "--threads", str(workers), "--quiet"]
        subprocess.run(
            [sys.executable, "-m", "prunelab", "study", "run", file, *flags], check=True, capture_output=True
        )


if __name__ == "__main__":
    seconds = race({"1": lambda: run(1), "2": lambda: run(2)}, repeats=1)
    print_table(
        ["Workers", "Seconds", "Speed"], [[n, f"{s:.1f}", f"{seconds['1'] / s:.2f}x"] for n, s in seconds.items()]
    )
