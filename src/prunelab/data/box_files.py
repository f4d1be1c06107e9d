"""Reading images with boxes: a `data.yaml` in YOLO's form, or a folder in COCO's."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml

from prunelab.data.boxes import Boxes, BoxStore, corners_of, extent
from prunelab.data.dataset import Data, Samples
from prunelab.data.image_files import PARTS, image_files
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, explained, listing

YAML_ENDINGS = (".yaml", ".yml")
NOTHING = ("", "~", "null", "none")
# Labelling tools let a box hang over the edge a little. One that does by more than this share is a mistake.
OVERHANG = 0.05
# No share is this large, and hardly any box in pixels lies within it.
PIXELS = 2
COCO_FILES = "[aA]nnotations/*.[jJ][sS][oO][nN]", "*/_annotations.coco.[jJ][sS][oO][nN]"


def read_boxes(path: Path) -> Data | None:
    """Return None for a path that is in neither form."""
    if path.is_dir():
        own = [file for file in path.iterdir() if file.stem.lower() == "data" and file.suffix.lower() in YAML_ENDINGS]
        stores = _read_yolo(min(own)) if own and _is_yolos(min(own)) else _read_coco(path)
    else:
        stores = _read_yolo(path) if path.suffix.lower() in YAML_ENDINGS else {}
    if not stores:
        return None
    empty = sum(int((~boxes.has_area).sum()) for store in stores.values() for boxes in store.boxes)
    if empty:
        warn(f"{path} has {empty:,} box{'es' * (empty > 1)} of no size, left out.")

    def samples(store: BoxStore) -> Samples:
        sized = replace(store, boxes=[boxes[boxes.has_area] for boxes in store.boxes])
        return Samples.of(sized, torch.zeros(len(store.files), dtype=torch.long))

    main, *held = (samples(stores[part]) for part in ("train", "val", "test") if part in stores)
    return Data(
        source=str(path),
        kind="images",
        main=main,
        val=held[0] if len(held) == 2 else None,
        test=held[-1] if held else None,
        labelled=False,
        no_classes=f"{path} has boxes, and no class for a whole image.",
        unlabelled_parts=frozenset({"val", "test"}),
    )


def _store(images: list[Path], boxes: list[Boxes], names: Mapping[int, str], are_ids: bool) -> BoxStore:
    root = Path(os.path.commonpath([image.parent for image in images]))
    files = [image.relative_to(root).as_posix() for image in images]
    return BoxStore(root, files, boxes=boxes, names=names, are_ids=are_ids)


def _folders_in(folder: Path) -> set[str]:
    return {each.name.lower() for pattern in ("*/", "*/*/") for each in folder.glob(pattern)}


def _are_folders(names: Mapping[int, str], folder: Path) -> bool:
    """Say whether the classes are those of whole images, each with a folder of its own."""
    return len(names) > 1 and {str(name).lower() for name in names.values()} <= _folders_in(folder)


def _inside(boxes: Boxes, place: str) -> Boxes:
    """Clip boxes, which are in shares, to their image, or refuse one that is far outside."""
    if not ((boxes.corners - 0.5).abs() <= 0.5 + OVERHANG).all():
        raise PrunelabError(f"{place} has a box outside the image. Mend it, or clip it to the image.")
    return replace(boxes, corners=boxes.corners.clamp(0, 1))


# YOLO's form


def _is_yolos(file: Path) -> bool:
    """Say whether a folder's data.yaml is about boxes. Other data may have a file of that name too."""
    if _folders_in(file.parent) & {"labels"}:
        return True
    try:
        settings, names = _yolo_settings(file)
    except PrunelabError:
        return False
    return bool(names and settings.keys() & PARTS.keys()) and not _are_folders(names, file.parent)


def _yolo_settings(file: Path) -> tuple[dict[str, Any], dict[int, str]]:
    with explained(f"Cannot read {file}", "It should be YAML with the keys train, val and names."):
        try:
            # This loader leaves a class that is called "no" or "1" a text. A `download` entry is never looked at.
            stated = yaml.load(file.read_bytes(), yaml.BaseLoader) or {}
        except yaml.MarkedYAMLError as error:
            # Its message has the place and the cause on later lines.
            place = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
            raise ValueError(f"{place}{error.problem}") from error
        if not isinstance(stated, dict):
            raise ValueError("it has no keys")
        settings = {key.lower(): value for key, value in stated.items() if str(value).lower() not in NOTHING}
        listed = settings.get("names") or list(map(str, range(int(settings.get("nc", 0)))))
        names = dict(enumerate(listed)) if isinstance(listed, list) else {int(n): each for n, each in listed.items()}
    return settings, names


def _read_yolo(file: Path) -> dict[str, BoxStore]:
    settings, names = _yolo_settings(file)
    if not names:
        raise PrunelabError(f"{file} has no `names`. List the classes there, in the order of their numbers.")
    stores = {}
    for key in filter(PARTS.__contains__, settings):
        if PARTS[key] in stores:
            raise PrunelabError(f"{file} names the part {PARTS[key]} twice, the second time as {key}. Keep one.")
        entries = settings[key] if isinstance(settings[key], list) else [settings[key]]
        images = [image for entry in entries for image in _images_at(file, settings.get("path", ""), key, str(entry))]
        boxes = [_yolo_boxes(_label_file(image), names, "kpt_shape" in settings) for image in images]
        stores[PARTS[key]] = _store(images, boxes, names, are_ids=False)
    if not stores:
        raise PrunelabError(f"{file} names no images. Give their folders under train, val and test.")
    return stores


def _images_at(file: Path, base: str, key: str, entry: str) -> list[Path]:
    """Return the images in a folder, or those that a text file lists."""
    root, entry = Path(base.replace("\\", "/")).expanduser(), entry.replace("\\", "/")
    # A relative `path` is often the name of the file's own folder, and Roboflow starts each entry with one "../" more.
    roots = [file.parent / root, root, file.parent.absolute().parent / root] if base else [file.parent]
    places = [each / way for way in (entry, entry.removeprefix("../")) for each in roots]
    place = next((Path(os.path.abspath(each)) for each in places if each.exists()), None)  # noqa: PTH100
    if place is None:
        raise PrunelabError(f"In {file}, {key} points to {places[0]}, which does not exist. Nothing is downloaded.")
    if place.is_dir():
        images = [place / each for each in image_files(place, place)]
    else:
        with explained(f"Cannot read {place}"):
            lines = place.read_text(encoding="utf-8-sig").replace("\\", "/").splitlines()
        images = [place.parent / line.strip() for line in lines if line.strip()]
    missing = [str(image) for image in images if not image.is_file()]
    if missing or not images:
        lack = f"lists images that do not exist: {listing(missing, 3)}" if missing else "has no images"
        raise PrunelabError(f"In {file}, {key} points to {place}, which {lack}.")
    return images


def _label_file(image: Path) -> Path:
    """The last folder called "images" becomes "labels". Without one, the labels lie beside the images."""
    parts = list(image.with_suffix(".txt").parts)
    for place in reversed(range(len(parts) - 1)):
        if parts[place].lower() == "images":
            parts[place] = "Labels" if Path(*parts[:place], "Labels").is_dir() else "labels"
            break
    file = Path(*parts)
    return next(filter(Path.is_file, (file, file.with_suffix(".TXT"))), file)


def _yolo_boxes(file: Path, names: Mapping[int, str], has_keypoints: bool) -> Boxes:
    """Read rows of a class, a centre and a size. A polygon stands for its bounding box, and no file for background."""
    with explained(f"Cannot read {file}"):
        lines = file.read_text(encoding="utf-8-sig").splitlines() if file.is_file() else []
    rows = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            rows.append(_yolo_row(line, f"Line {number} of {file}", names, has_keypoints))
    table = torch.tensor(list(dict.fromkeys(rows))).reshape(-1, 5)
    return _inside(Boxes(corners_of(table[:, 1:]), table[:, 0].long()), str(file))


def _yolo_row(line: str, place: str, names: Mapping[int, str], has_keypoints: bool) -> tuple[float, ...]:
    line = line.strip().rstrip(",; ")
    fields = re.split(r"[,;]?\s+|;", line)
    # Between spaces, a comma is a decimal one.
    fields = [each.replace(",", ".") for each in fields] if len(fields) > 1 else line.split(",")
    with explained(f"{place} is not a row of numbers", "Write a class number, a centre, a width and a height."):
        kind, *values = map(float, fields[:5] if has_keypoints else fields)
    if kind not in names:
        raise PrunelabError(f"{place} has the class {kind:g}, and `names` lists only {len(names)}, from 0.")
    if len(values) < 4 or len(values) % 2:
        raise PrunelabError(f"{place} has {len(values) + 1} numbers. Write a class, a centre, a width and a height.")
    if max(values) >= PIXELS:
        raise PrunelabError(f"{place} is in pixels. YOLO's form takes shares of the image's width and height, in 0..1.")
    if len(values) > 4:
        (left, *_, right), (top, *_, bottom) = sorted(values[::2]), sorted(values[1::2])
        values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
    return kind, *values


# COCO's form


def _read_coco(folder: Path) -> dict[str, BoxStore]:
    files = [file for pattern in COCO_FILES for file in sorted(folder.glob(pattern))]
    # COCO's own folder has captions and keypoints too, and other data has annotations without boxes.
    named = [file for file in files if file.name.lower().startswith(("instances", "_annotations"))]
    files = named or [file for file in files if all(key in file.read_bytes() for key in (b'"bbox"', b'"categories"'))]
    by_part: dict[str, Path] = {}
    for file in files:
        words = re.findall("[a-z]+", f"{file.parent.name} {file.stem}".lower())
        part = next((PARTS[word] for word in words if word in PARTS), "train")
        other = by_part.setdefault(part, file)
        if other != file:
            raise PrunelabError(f"Both {other} and {file} seem to be the part {part}. Keep one there.")
    stores = {part: _coco_store(folder, file) for part, file in by_part.items()}
    return {} if any(_are_folders(store.names, folder) for store in stores.values()) else stores


def _coco_store(folder: Path, file: Path) -> BoxStore:
    with explained(f"Cannot read {file}", "It should be JSON with the keys images, annotations and categories."):
        content = json.loads(file.read_bytes())
        names = {int(each["id"]): str(each["name"]) for each in content["categories"]}
        by_image = defaultdict(list)
        for each in content.get("annotations", ()):
            # Some tools write numbers as texts.
            by_image[str(each["image_id"])].append(each | {"bbox": list(map(float, each["bbox"]))})
        strays = by_image.keys() - {str(image["id"]) for image in content["images"]}
        if strays:
            warn(f"{file} has boxes for image ids that it does not list, left out: {listing(sorted(strays), 3)}.")
        boxes = [_coco_boxes(image, by_image[str(image["id"])], names, file) for image in content["images"]]
        listed = [image["file_name"].replace("\\", "/") for image in content["images"]]
        largest = max((max(each["bbox"]) for own in by_image.values() for each in own), default=PIXELS)
        root = next((each for each in _image_folders(folder, file) if (each / listed[0]).is_file()), folder)
    if largest <= 1:
        raise PrunelabError(f"The boxes of {file} are shares of the image. COCO's form takes pixels.")
    missing = [name for name in listed if not (root / name).is_file()]
    if missing:
        raise PrunelabError(f"{file} lists images that are not in {root}: {listing(missing, 3)}.")
    return _store([root.absolute() / name for name in listed], boxes, names, are_ids=True)


def _image_folders(folder: Path, file: Path) -> Iterator[Path]:
    own = re.sub("(?i)^instances_", "", file.stem)
    yield from (file.parent, folder / own, folder / "images" / own, folder / "images")


def _coco_boxes(
    image: dict[str, Any], annotations: list[dict[str, Any]], names: Mapping[int, str], file: Path
) -> Boxes:
    place = f"In {file}, {image['file_name']}"
    classes = [int(each["category_id"]) for each in annotations]
    if not names.keys() >= set(classes):
        raise PrunelabError(f"{place} has a box of category {min(set(classes) - names.keys())}, which is not listed.")
    starts, sizes = torch.tensor([each["bbox"] for each in annotations], dtype=torch.float32).reshape(-1, 4).split(2, 1)
    corners = torch.cat([starts, starts + sizes], 1) / extent((int(image["height"]), int(image["width"])))
    crowds = torch.tensor([bool(int(each.get("iscrowd") or 0)) for each in annotations], dtype=torch.bool)
    return _inside(Boxes(corners, torch.tensor(classes, dtype=torch.long), crowds=crowds), place)
