"""`prunelab --help` against `import torch`, each in a new process.

python -m benchmarks.help_speed
"""

import subprocess
import sys
from functools import partial

from benchmarks.harness import print_table, race

COMMANDS = {
    "import torch": ["-c", "import torch"],
    "prunelab --help": ["-m", "prunelab", "--help"],
    "prunelab prune --help": ["-m", "prunelab", "prune", "--help"],
}

if __name__ == "__main__":
    seconds = race(
        {name: partial(subprocess.check_output, [sys.executable, *words]) for name, words in COMMANDS.items()}, 7
    )
    rows = [[name, f"{each:.3f}", f"{each / seconds['import torch']:.2f}"] for name, each in seconds.items()]
    print_table(["Command", "Seconds", "Ratio"], rows)
