"""Images of coloured rectangles with their boxes, in YOLO's and COCO's forms, and detectors for them."""

import json
import os
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

NAMES = ["red", "green"]
COLOURS = [(255, 0, 0), (0, 255, 0)]
WIDTH, HEIGHT = 96, 64


def scene(generator):
    """Return an image with a rectangle in each half, and their classes and corners."""
    image = Image.fromarray(generator.randint(60, size=(HEIGHT, WIDTH, 3)).astype(np.uint8))
    found = []
    for start in (0, WIDTH // 2):
        kind, (width, height) = int(generator.randint(2)), generator.randint(18, 40, 2).tolist()
        left, top = start + int(generator.randint(WIDTH // 2 - width)), int(generator.randint(HEIGHT - height))
        ImageDraw.Draw(image).rectangle((left, top, left + width - 1, top + height - 1), COLOURS[kind])
        found.append((kind, left, top, left + width, top + height))
    return image, found


def scenes(counts):
    generator = np.random.RandomState(0)
    for part, count in zip(("train", "val", "test"), counts, strict=True):
        for number in range(count):
            yield part, number, *scene(generator)


def write_yolo(folder, counts=(32, 8, 8)):
    for part, number, image, found in scenes(counts):
        for kind in ("images", "labels"):
            (folder / kind / part).mkdir(parents=True, exist_ok=True)
        image.save(folder / "images" / part / f"{number:03}.png")
        rows = [
            (
                kind,
                (left + right) / 2 / WIDTH,
                (top + bottom) / 2 / HEIGHT,
                (right - left) / WIDTH,
                (bottom - top) / HEIGHT,
            )
            for kind, left, top, right, bottom in found
        ]
        text = "".join(" ".join(f"{value:.6g}" for value in row) + "\n" for row in rows)
        (folder / "labels" / part / f"{number:03}.txt").write_text(text)
    (folder / "data.yaml").write_text("train: images/train\nval: images/val\ntest: images/test\nnames: [red, green]\n")
    return folder / "data.yaml"


def write_coco(folder, counts=(32, 8, 8), ids=(1, 2)):
    content = {}
    for part, number, image, found in scenes(counts):
        (folder / f"{part}2017").mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{part}2017" / f"{number:03}.png")
        categories = [{"id": each, "name": name} for each, name in zip(ids, NAMES, strict=True)]
        own = content.setdefault(part, {"images": [], "annotations": [], "categories": categories})
        own["images"].append({"id": number + 7, "file_name": f"{number:03}.png", "width": WIDTH, "height": HEIGHT})
        for kind, left, top, right, bottom in found:
            box = [left, top, right - left, bottom - top]
            own["annotations"].append({"image_id": number + 7, "category_id": ids[kind], "bbox": box, "iscrowd": 0})
    (folder / "annotations").mkdir()
    for part, own in content.items():
        (folder / "annotations" / f"instances_{part}2017.json").write_text(json.dumps(own))
    return folder


def keep_ultralytics_at_home(folder):
    """Without these, it looks for a network, installs packages, sends usage data and downloads a font."""
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(folder)}
    (folder / "Ultralytics").mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), folder / "Ultralytics/Arial.ttf")


@torch.no_grad()
def lively(model, run):
    """Give a random model the statistics of one batch, so that its signal does not die on the way."""
    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]
    momenta = [each.momentum for each in norms]
    model.eval()
    for norm in norms:
        norm.train().momentum = 1.0
    run(model)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
        norm.running_var += 0.1
    return model.eval()


def photos(count, height=64, width=64):
    generator = np.random.RandomState(1)
    images = [np.array(scene(generator)[0].resize((width, height))) for _ in range(count)]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous() / 255


class DenseDetector(nn.Module):
    """A few convolutions that give a box and two scores for each cell, in YOLO's form."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 24, 4, 4), nn.ReLU(), nn.Conv2d(24, 24, 3, 2), nn.ReLU())
        self.head = nn.Conv2d(24, 6, 1)

    def forward(self, images):
        boxes, scores = self.head(self.layers(images)).flatten(2).sigmoid().split([4, 2], 1)
        return torch.cat([images.shape[3] * boxes, scores], 1)


def random_yolo(name):
    """Return a `YOLO` object for inputs of 64 pixels."""
    from ultralytics import YOLO
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    yolo = YOLO(f"{name}.yaml")
    yolo.model = lively(DetectionModel(f"{name}.yaml", nc=2, verbose=False), lambda model: model(photos(16)))
    yolo.model.names, yolo.overrides["imgsz"] = dict(enumerate(NAMES)), 64
    return yolo


TINY_YOLO = """
nc: 2
backbone:
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, C3k2, [32, False, 0.5]]
  - [-1, 1, Conv, [48, 3, 2]]
  - [-1, 1, C3k2, [48, False, 0.5]]
head:
  - [[5], 1, Detect, [nc]]
"""


def trained_yolo(folder):
    """Train a small YOLO with Ultralytics itself, and return its file and its data."""
    from ultralytics import YOLO

    data = write_yolo(folder / "shapes", (128, 32, 48))
    (folder / "tiny.yaml").write_text(TINY_YOLO)
    settings = {"imgsz": 96, "batch": 16, "nbs": 16, "optimizer": "AdamW", "lr0": 0.01, "warmup_epochs": 0, "mosaic": 0}
    settings |= {"amp": False, "plots": False, "val": False, "workers": 0, "hsv_h": 0, "scale": 0.2, "cache": "ram"}
    YOLO(folder / "tiny.yaml").train(data=data, epochs=25, project=folder, name="run", device="cpu", **settings)
    return folder / "run/weights/last.pt", data
