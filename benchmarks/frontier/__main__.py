"""`frontier` on the flowers beside its rivals, and its cuts on two published models.

    python -m benchmarks.frontier FOLDER [STEP...]

FOLDER keeps the models and their figures, so steps can run one at a time. Without any, all run, each in a process of
its own. The rivals follow the frontiers, whose time they get. `table` times all files in turns, and draws
FOLDER/flowers.svg.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.frontier import published, rivals
from benchmarks.frontier.frontiers import ALONE, TOGETHER, cost_of, make_frontier
from benchmarks.frontier.summary import summarise

RIVALS = {"inputs": rivals.smaller_inputs, "torch-pruning": rivals.torch_pruning, "networks": rivals.smaller_networks}
OTHERS = {"table": summarise, "imagenet": published.imagenet, "cifar": published.cifar}
OTHERS["cifar-3x"] = partial(published.cifar, at_a_third=True)


def run(folder: Path, step: str) -> None:
    if step in RIVALS:
        # Each is compared with that frontier.
        RIVALS[step](folder, cost_of(folder, TOGETHER if step == "networks" else ALONE[0])["seconds"])
    elif step in OTHERS:
        OTHERS[step](folder)
    else:
        make_frontier(folder, step)


if __name__ == "__main__":
    ((kept := Path(sys.argv[1])) / "files").mkdir(parents=True, exist_ok=True)
    if len(steps := sys.argv[2:] or [*ALONE, TOGETHER, *RIVALS, *OTHERS]) == 1:
        run(kept, steps[0])
    else:
        for each in steps:
            subprocess.run([sys.executable, "-m", __package__, kept, each], check=True)
