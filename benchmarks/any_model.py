"""A denoiser, pruned to a latency budget with no labels.

    python -m benchmarks.any_model FOLDER [ROW...]

FOLDER keeps each row's figures, so rows can run one at a time, and none is repeated. Without rows, all run.
"""

import json
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import prunelab
from benchmarks.harness import data_folder, print_table

NOISE, CROP, CROPS = 25 / 255, 48, 2000


def figures(result: prunelab.PruneResult, before: float, after: float) -> dict:
    return {"original": before, "pruned": after, "speedup": result.speedup, "met": result.budget["met"]}


class Denoiser(nn.Module):
    """DnCNN (Zhang et al. 2017), with its BatchNorm folded in."""

    def __init__(self) -> None:
        super().__init__()
        widths = [1, *[64] * 16, 1]
        layers = [each for pair in pairwise(widths) for each in (nn.Conv2d(*pair, 3, padding=1), nn.ReLU())]
        self.model = nn.Sequential(*layers[:-1])
        self.load_state_dict(load_file(data_folder() / "denoising/dncnn-25.safetensors"))

    def forward(self, noisy: torch.Tensor) -> torch.Tensor:
        return noisy - self.model(noisy)


def grey(file: Path) -> torch.Tensor:
    return torch.from_numpy(np.array(Image.open(file).convert("L")))[None] / 255


def noisy_crops() -> torch.Tensor:
    generator, files = torch.Generator().manual_seed(0), sorted(data_folder().glob("flowers/train/*/*"))
    crops = []
    for number in torch.randperm(len(files), generator=generator)[:CROPS]:
        image = grey(files[number])
        top, left = (int(torch.randint(side - CROP + 1, (), generator=generator)) for side in image.shape[1:])
        crops.append(image[:, top : top + CROP, left : left + CROP])
    return torch.stack(crops) + NOISE * torch.randn(len(crops), 1, CROP, CROP, generator=generator)


def set12_psnr(model: nn.Module) -> float:
    generator, errors = torch.Generator().manual_seed(0), []
    for clean in map(grey, sorted(data_folder().glob("denoising/set12/*.png"))):
        noisy = clean + NOISE * torch.randn(clean.shape, generator=generator)
        errors.append((model(noisy[None]).clamp(0, 1) - clean).square().mean())
    return float(-10 * torch.stack(errors).log10().mean())


def denoiser(**request: object) -> dict:
    result = prunelab.prune(Denoiser().eval(), noisy_crops(), metric=set12_psnr, limit=64, **request)
    return figures(result, result.original.metric, result.pruned.metric)


ROWS = {
    "denoiser": partial(denoiser, keep="latency=50%"),
    "denoiser-500": partial(denoiser, keep="latency=25%", steps=500),
}


def main(folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        if not (file := folder / f"{name}.json").exists():
            started = time.perf_counter()
            file.write_text(json.dumps(ROWS[name]() | {"seconds": time.perf_counter() - started}))
    kept = {name: json.loads(file.read_text()) for name in ROWS if (file := folder / f"{name}.json").exists()}
    rows = [
        [
            name,
            f"{f['original']:.2f}",
            f"{f['pruned']:.2f}",
            f"{f['speedup']:.2f}x",
            f["met"],
            f"{f['seconds']:.0f}",
        ]
        for name, f in kept.items()
    ]
    print_table(["Row", "Original", "Pruned", "Speed-up", "Budget met", "Seconds in all"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(ROWS))
