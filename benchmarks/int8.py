"""`--precision int8` with no steps beside ONNX Runtime's own int8, on the networks that are hard to quantise.

python -m benchmarks.int8 FOLDER [MODEL...]
"""

import sys
from pathlib import Path

from benchmarks.harness import print_table
from benchmarks.scoreboard.bench import Bench, contest
from benchmarks.scoreboard.rivals import static_int8

MODELS = ["mobilenetv2", "mobilenetv3", "efficientnet"]


def row(bench: Bench, name: str) -> list[str]:
    work = bench.published(name, bench.data("imagenet-sample"))
    original = work.original()
    found = contest(original, work.ours(precision="int8", steps=0), static_int8(work, original))
    figures = [f"{each.score:.1f} at {each.speedup:.2f}x" for each in (*found.rivals, found.ours)]
    return [name, f"{found.original.score:.1f}", *figures]


if __name__ == "__main__":
    rows = (row(Bench(Path(sys.argv[1])), name) for name in sys.argv[2:] or MODELS)
    print_table(["Model", "Float", "Plain int8", "prunelab"], rows)
