"""One folder of images for each class."""

import re
from pathlib import Path

import torch

from prunelab.console import warn
from prunelab.data.dataset import Data, class_key
from prunelab.data.image_files import FolderStore, image_files
from prunelab.data.samples import Samples
from prunelab.errors import PrunelabError, listing
from prunelab.files import as_unicode

PARTS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def read_folders(root: Path) -> Data | None:
    roots = _parts(root)
    found = {part: _images_by_class(folder) for part, folder in (roots or {"train": root}).items()}
    found = {part: found[part] for part in ("train", "val", "test") if found.get(part)}
    if not found:
        return None
    # A held-out part may spell a class otherwise. Within one part, "a" and "A" are two classes.
    first = next(iter(found.values()))
    usual = {class_key(name): name for name in first}
    names = (name for part in found.values() for name in part)
    meant = {name: name if name in first else usual.get(class_key(name), name) for name in names}
    classes = _class_list(sorted(set(meant.values())), root)
    if unseen := sorted(set(meant.values()) - set(first)):
        warn(f"{root} has no training images of {listing(unseen)}. A model that is trained here gets those wrong.")
    places = {name: i for i, name in enumerate(classes)}
    number = {name: places[spelling] for name, spelling in meant.items()}

    def samples(part: str) -> Samples:
        files = [file for group in found[part].values() for file in group]
        labels = [number[name] for name, group in found[part].items() for _ in group]
        return Samples.of(FolderStore(roots.get(part, root), files), torch.tensor(labels))

    main, *held = (samples(part) for part in found)
    val = held[0] if len(held) == 2 else None
    return Data(str(root), "images", main, val, held[-1] if held else None, classes)


def _parts(root: Path) -> dict[str, Path]:
    """Return the folder of each split. One called "train" that holds images, and no folders, is a class instead."""
    named = [child for child in _subfolders(root) if child.name.lower() in PARTS]
    roots: dict[str, Path] = {}
    for child in filter(_subfolders, named):
        if (other := roots.setdefault(PARTS[child.name.lower()], child)) != child:
            raise PrunelabError(f"{root} has both {other.name} and {child.name}, which name one split. Keep one.")
    for child in named if roots else ():
        if child not in roots.values() and image_files(child, child):
            warn(f"{child} has no folder for each class, so its images have no labels, and are left out.")
    return roots


def _subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and not p.name.startswith((".", "__MACOSX")))


def _images_by_class(folder: Path) -> dict[str, list[str]]:
    return {as_unicode(child.name): files for child in _subfolders(folder) if (files := image_files(child, folder))}


def _class_list(names: list[str], root: Path) -> tuple[str, ...]:
    """Return the names, or all of ImageNet's classes if they are its WordNet ids, so that the indices are its own."""
    if all(re.fullmatch(r"n\d{8}", name) for name in names):
        from timm.data import ImageNetInfo

        imagenet = tuple(ImageNetInfo("imagenet-1k").label_names())
        if set(names) <= set(imagenet):
            return imagenet
        if len(set(names) & set(imagenet)) > 0.9 * len(names):
            stranger = min(set(names) - set(imagenet))
            raise PrunelabError(f"{root} has ImageNet's classes, but {stranger} is not one of them. Remove it.")
    return tuple(names)
