"""The photos guide's `train` and `prune` on 1,000 flowers, for four timm families, against the new head alone.

python -m benchmarks.photos [MODEL...]
"""

import sys
from dataclasses import replace

import prunelab
from benchmarks.harness import data_folder, print_table

MODELS = [
    "resnet18.a1_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "convnext_atto.d2_in1k",
    "mobilenetv2_100.ra_in1k",
]


def row(name: str) -> list[str]:
    data = prunelab.load_data(data_folder() / "flowers")
    data = replace(data, main=data.main.balanced(1000, seed=0))
    model = prunelab.load_model(f"timm:{name}", data, input_shape=[128], new_head=True)
    head, tuned = (prunelab.train(model, data, epochs=epochs) for epochs in (0, 5))
    figures = [f"{100 * each.measurement.accuracy:.1f}" for each in (head, tuned)]
    small = prunelab.prune(tuned.artifact, data, keep="flops=50%", epochs=2)
    return [name, *figures, f"{100 * small.pruned.accuracy:.1f}"]


if __name__ == "__main__":
    print_table(["Model", "Head alone", "After train", "After prune"], map(row, sys.argv[1:] or MODELS))
