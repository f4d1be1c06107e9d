"""Images with boxes: their store, their classes as a model numbers them, and their places in a model's input."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from prunelab.data.dataset import Data, class_key
from prunelab.data.image_files import FolderStore, placements
from prunelab.data.preprocessing import ArrayPreprocessing
from prunelab.support.errors import PrunelabError, listing

# What libraries call a class that has no name.
PLACEHOLDER = re.compile(r"(LABEL_|class_?)?\d+")


@dataclass(frozen=True)
class Boxes:
    """One image's boxes. `corners` is (boxes, 4): left, top, right and bottom.

    A detector's have `scores`. Among labels, `crowds` marks regions in which no detection counts, as in COCO.
    """

    corners: Tensor
    classes: Tensor
    scores: Tensor | None = None
    crowds: Tensor | None = None

    @classmethod
    def of(cls, label: Any, size: Sequence[int]) -> "Boxes | None":
        """Read a label in torchvision's form or in Hugging Face's, for an input of this (height, width)."""
        if isinstance(label, Boxes):
            return label
        if not (isinstance(label, Mapping) and "boxes" in label and label.keys() & {"labels", "class_labels"}):
            return None
        places = torch.as_tensor(label["boxes"]).float().reshape(-1, 4).cpu()
        if "class_labels" in label:
            places = corners_of(places) * extent(size)
        classes = torch.as_tensor(label.get("class_labels", label.get("labels"))).long().cpu()
        crowds = torch.as_tensor(label["iscrowd"]).bool().cpu() if "iscrowd" in label else None
        return cls(places, classes, crowds=crowds)

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, chosen: Tensor) -> "Boxes":
        return replace(self, **{name: each[chosen] for name, each in vars(self).items() if each is not None})

    @property
    def has_area(self) -> Tensor:
        return (self.corners[:, 2:] > self.corners[:, :2]).all(1)


def extent(size: Sequence[int]) -> Tensor:
    """Return the factors from a box's shares to its pixels, in an image of this (height, width)."""
    height, width = size[-2:]
    return torch.tensor([width, height, width, height], dtype=torch.float32)


def corners_of(boxes: Tensor) -> Tensor:
    """Convert from centres and sizes, on the last axis."""
    centres, sizes = boxes.split(2, -1)
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def resized_labels(labels: Any, before: Sequence[int], after: Sequence[int]) -> Any:
    """Return a batch's labels for its images at another size. Only boxes change."""
    if tuple(before) == tuple(after) or not isinstance(labels, list | tuple):
        return labels
    found = [Boxes.of(each, before) for each in labels]
    factors = extent(after) / extent(before)
    pairs = zip(labels, found, strict=True)
    return [label if boxes is None else replace(boxes, corners=boxes.corners * factors) for label, boxes in pairs]


@dataclass(frozen=True)
class BoxStore(FolderStore):
    """Image files, each with its `boxes` in shares of its sides.

    `names` has the classes by the data's own numbers, which `are_ids` if they are COCO's category ids and not places in
    a list. `numbers` takes those to a model's.
    """

    boxes: Sequence[Boxes] = field(default=(), repr=False)
    names: Mapping[int, str] = field(default_factory=dict)
    are_ids: bool = False
    numbers: Mapping[int, int] | None = None

    @property
    def has_labels(self) -> bool:
        return any(map(len, self.boxes))

    def digest(self) -> bytes:
        content = b"|".join(each.corners.numpy().tobytes() + each.classes.numpy().tobytes() for each in self.boxes)
        return hashlib.sha256(super().digest() + content).digest()

    def placed(self, rows: Tensor, preprocessing: ArrayPreprocessing) -> list[Boxes]:
        """Return these images' boxes in the pixels of the model's input, with the model's class numbers."""
        assert preprocessing.shape
        assert self.numbers is not None
        found, places = [], placements([self.root / self.files[row] for row in rows.tolist()], preprocessing)
        for row, (left, top, width, height) in zip(rows.tolist(), places, strict=True):
            boxes = self.boxes[row]
            corners = boxes.corners * extent((height, width)) + torch.tensor([left, top, left, top])
            corners = corners.clamp(min=0).minimum(extent(preprocessing.shape))
            classes = torch.tensor([self.numbers[each] for each in boxes.classes.tolist()], dtype=torch.long)
            boxes = replace(boxes, corners=corners, classes=classes)
            found.append(boxes[boxes.has_area])
        return found

    def numbered_as(self, classes: Sequence[str], first: int, source: str) -> "BoxStore":
        """Match the classes to a model's, by name if both have names. Its classes before `first` are background."""
        used = sorted({number for each in self.boxes for number in each.classes.tolist()})
        own = f"Its {len(classes) - first} classes are {listing(classes[first:], 10)}."
        if _are_named(classes) and _are_named(list(self.names.values())):
            places = {class_key(name): number for number, name in enumerate(classes)}
            # Two of a model's classes may share a name.
            places |= {name: number for number, name in enumerate(classes)}
            numbers = {n: places.get(name, places.get(class_key(name), -1)) for n, name in self.names.items()}
            numbers |= {n: n for n, name in self.names.items() if name in classes[n : n + 1]}
        elif len(self.names) == len(classes) - first:
            numbers = {number: place for place, number in enumerate(sorted(self.names), first)}
        else:
            own = f"It has {len(classes) - first} classes, and the labels list {len(self.names)}."
            are_the_models = self.are_ids or not first
            numbers = {n: n if are_the_models and first <= n < len(classes) else -1 for n in self.names}
        unknown = [self.names[number] for number in used if numbers[number] < 0]
        if unknown:
            raise PrunelabError(
                f"{source} has boxes of classes that the model does not know: {listing(unknown)}. {own} "
                "Use data with the model's classes."
            )
        return replace(self, numbers={number: place for number, place in numbers.items() if place >= 0})


def _are_named(classes: Sequence[str]) -> bool:
    return not all(map(PLACEHOLDER.fullmatch, classes))


def with_model_classes(data: Data, classes: Sequence[str], first: int) -> tuple[Data, tuple[str, ...]]:
    """Number the boxes as a detector's `classes`. Also return those, with the data's names if they have none."""
    names, parts, are_named = list(classes), {}, _are_named(classes)
    for key in ("main", "val", "test"):
        part = getattr(data, key)
        if part is not None and isinstance(part.store, BoxStore):
            store = part.store.numbered_as(classes, first, data.source)
            parts[key] = replace(part, store=store)
            for number, place in (store.numbers or {}).items():
                names[place] = names[place] if are_named else store.names[number]
    return replace(data, **parts), tuple(names)
