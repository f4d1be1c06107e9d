"""`auto` on all cores, alone and beside as many busy processes, with OpenMP's own waiting and with prunelab's.

python -m benchmarks.busy_machine [idle|busy ...]
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

from benchmarks.harness import data_folder, print_table

# What GNU OpenMP spins for when it is told nothing.
ITS_OWN = {"GOMP_SPINCOUNT": "300000"}


def seconds(environment: dict[str, str]) -> float:
    folder = data_folder()
    command = [sys.executable, "-m", "prunelab", "prune", "resnet20", "--data", folder / "cifar-10-batches-bin"]
    command += ["--weights", folder / "resnets/resnet20.safetensors", "--keep", "flops=50%", "--set", "samples=256"]
    command += ["--threads", str(os.cpu_count()), "--steps", "0", "--limit", "10", "--no-latency", "--json", "--quiet"]
    with tempfile.TemporaryDirectory() as out:
        found = subprocess.check_output([*command, "--out", f"{out}/small"], env=os.environ | environment)
    return json.loads(found)["seconds"]


def row(load: str) -> list[str]:
    with ExitStack() as stack:
        for _ in range(os.cpu_count() if load == "busy" else 0):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        theirs, ours = seconds(ITS_OWN), seconds({})
    return [load, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}x"]


if __name__ == "__main__":
    print_table(["Machine", "OpenMP's own (s)", "prunelab's (s)", "Speed"], map(row, sys.argv[1:] or ["idle", "busy"]))
