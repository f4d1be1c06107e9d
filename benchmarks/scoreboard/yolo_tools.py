"""Training, scoring and exporting a YOLO with Ultralytics itself, and cutting one with Torch-Pruning.

Ultralytics is imported only once `keep_ultralytics_at_home` has run.
"""

import copy
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch_pruning
from torch import nn

SIDE, EPOCHS = 256, 60
# For a few hundred images. With `amp`, Ultralytics would download a model to check it on.
TRAINING = {"batch": 8, "nbs": 8, "optimizer": "AdamW", "lr0": 0.003, "warmup_bias_lr": 0, "amp": False}
QUIETLY = {"device": "cpu", "plots": False, "workers": 0, "exist_ok": True, "verbose": False}


@contextmanager
def _keeping_threads() -> Iterator[None]:
    """Ultralytics takes a thread from the process whenever it chooses a device, and the next rival would lack it."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_keeping_threads()
def trained(source: str | Path, data: Path, folder: Path, model: nn.Module | None = None, **settings: object) -> Path:
    """Train, and return the best weights on validation data. A `model` takes the place of the source's."""
    from ultralytics import YOLO
    from ultralytics.models.yolo.detect import DetectionTrainer

    threads = torch.get_num_threads()

    class Trainer(DetectionTrainer):
        def get_model(self, *args: Any, **kwargs: Any) -> nn.Module:
            # It would leave a core idle.
            torch.set_num_threads(threads)
            return super().get_model(*args, **kwargs) if model is None else model.requires_grad_()

    own = {"data": data, "project": folder.parent, "name": folder.name, "cache": "ram"}
    YOLO(source).train(trainer=Trainer, **TRAINING | QUIETLY | own | settings)
    return folder / "weights/best.pt"


@_keeping_threads()
def mean_average_precision(file: Path, data: Path, split: str, rect: bool = False) -> float:
    """In percent, for a `.pt` or an ONNX file. With `rect`, a `.pt` gets less padding than a square."""
    from ultralytics import YOLO

    own = {"project": file.parent, "name": "scoring"}
    found = YOLO(file, task="detect").val(data=data, split=split, rect=rect, **QUIETLY | own)
    return 100 * float(found.box.map)


@_keeping_threads()
def as_onnx(file: Path, out: Path) -> Path:
    from ultralytics import YOLO

    return Path(shutil.move(YOLO(file).export(format="onnx", simplify=False, device="cpu"), out))


class Unchunked(nn.Module):
    """A block of the C2f family with a convolution for each half, since Torch-Pruning cannot follow a chunk."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.halves, self.inner, self.last = nn.ModuleList(), block.m, block.cv2
        for rows in torch.arange(2 * block.c).chunk(2):
            half = copy.deepcopy(block.cv1)
            for tensor in (each for each in (*half.parameters(), *half.buffers()) if each.ndim):
                tensor.data = tensor.data[rows]
            half.conv.out_channels = half.bn.num_features = block.c
            self.halves.append(half)
        self.f, self.i, self.type = block.f, block.i, block.type

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = [half(x) for half in self.halves]
        for block in self.inner:
            parts.append(block(parts[-1]))
        return self.last(torch.cat(parts, 1))


def cut_by_torch_pruning(file: Path, share: float) -> nn.Module:
    """Cut by the groups' magnitudes to this share of the FLOPs, in multiples of 8. Attention and the outputs stay."""
    from ultralytics import YOLO

    whole, example = YOLO(file).model.requires_grad_(), torch.rand(1, 3, SIDE, SIDE)
    for number, layer in enumerate(whole.model):
        if type(layer).__name__ == "C3k2":
            whole.model[number] = Unchunked(layer).eval()
    ceiling = share * torch_pruning.utils.count_ops_and_params(whole, example)[0]
    for percent in range(10, 95, 2):
        model = copy.deepcopy(whole)
        head = model.model[-1]
        kept = [head.dfl, *(each[-1] for each in (*head.cv2, *head.cv3))]
        kept += [part for layer in model.model if type(layer).__name__ == "C2PSA" for part in (layer.cv1, layer.m)]
        importance = torch_pruning.importance.GroupMagnitudeImportance()
        settings = {"pruning_ratio": percent / 100, "round_to": 8, "ignored_layers": kept}
        torch_pruning.pruner.BasePruner(model, example, importance, output_transform=lambda y: y[0], **settings).step()
        if torch_pruning.utils.count_ops_and_params(model, example)[0] <= ceiling:
            break
    return model
