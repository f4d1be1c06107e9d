"""Arrays from any reader, checked and laid out as (sample, channel, ...), and NumPy's archives and .npy files."""

import math
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import torch
from torch import Tensor

from prunelab.data.dataset import Data, Samples, TensorStore
from prunelab.support.errors import PrunelabError, explained, listing
from prunelab.support.files import require_plausible, require_plausible_zip

MOST_CLASSES = 100_000
INPUT_KEYS = ("images", "x", "inputs", "data", "features")
LABEL_KEYS = ("labels", "y", "targets")


def class_numbers(labels: Any, source: str) -> Tensor:
    """Return labels as a vector of class indices. They may also come as a column, or one-hot."""
    with explained(f"The labels of {source} are not numbers", "Give one class number for each sample."):
        values = torch.as_tensor(labels).detach().cpu().double()
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and ((values == 1).sum(1) == 1).all() and (values.count_nonzero(1) == 1).all():
        values = values.argmax(1).double()
    if values.ndim != 1 or ((values != values.round()) | (values < 0) | (values >= MOST_CLASSES)).any():
        raise PrunelabError(
            f"The labels of {source} must be one whole number from 0 to {MOST_CLASSES - 1:,} for each sample."
        )
    return values.long()


def tensor_samples(inputs: Tensor, labels: Any, source: str) -> Samples:
    numbers = class_numbers(labels, source)
    if inputs.ndim < 2 or len(inputs) != len(numbers):
        raise PrunelabError(
            f"{source} has inputs of shape {tuple(inputs.shape)} and {len(numbers)} labels. "
            "It needs one row of inputs for each label."
        )
    if inputs.is_floating_point() and not inputs.isfinite().all():
        raise PrunelabError(f"{source} holds NaN or infinite inputs. Remove or replace them.")
    return Samples.of(TensorStore(inputs.detach()), numbers)


def image_samples(images: np.ndarray, labels: Any, source: str) -> Samples:
    """Make samples of (n, h, w), (n, h, w, c) or (n, c, h, w) images, as 8-bit pixels if the values allow it."""
    if images.ndim == 3:
        images = images[:, None]
    elif images.shape[3] in (1, 3, 4) and images.shape[1] not in (1, 3):
        images = images.transpose(0, 3, 1, 2)
    is_8_bit = images.dtype == np.uint8 or (
        1 < images.max(initial=0) <= 255 and images.min() >= 0 and (images == images.round()).all()
    )
    stored = np.array(images, np.uint8 if is_8_bit else np.float32, order="C")
    return tensor_samples(torch.from_numpy(stored), labels, source)


def read_npz(path: Path, labelled: bool = True) -> Data:
    with (
        explained(f"Cannot read {path} as an .npz archive", "It may be truncated; save it again."),
        path.open("rb") as stream,
        np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive,
    ):
        require_plausible_zip(path)
        with ZipFile(path) as entries:
            require_plausible(path, sum(_claimed_bytes(entries, name) for name in entries.namelist()))
        keys = {key.lower(): key for key in archive.files}
        names = {part: _keys_of_part(keys, part) for part in ("", "train", "val", "test")}
        names["val"] = names["val"] or _keys_of_part(keys, "valid") or _keys_of_part(keys, "validation")
        arrays = {part: (archive[pair[0]], archive[pair[1]]) for part, pair in names.items() if pair}
        if not labelled and not arrays:
            inputs = archive[next((keys[key] for key in INPUT_KEYS if key in keys), archive.files[0])]
            arrays = {"": (inputs, np.zeros(len(inputs)))}
    if not arrays:
        raise PrunelabError(
            f"{path} has the arrays {listing(keys.values())}. Name them images and labels, or x and y, "
            "or by split as in x_train, y_train, x_test and y_test."
        )
    first = next(iter(arrays.values()))[0]
    images = first.ndim == 4 or (first.ndim == 3 and (first.dtype == np.uint8 or "image" in "".join(keys)))
    classes = None
    if all(labels.dtype.kind in "US" for _, labels in arrays.values()):
        classes = np.unique(np.concatenate([labels.astype(str) for _, labels in arrays.values()]))

    def samples(inputs: np.ndarray, labels: np.ndarray) -> Samples:
        if inputs.dtype.kind not in "biuf":
            raise PrunelabError(f"The inputs in {path} are not numbers.")
        numbers = labels if classes is None else np.searchsorted(classes, labels.astype(str))
        if images:
            return image_samples(inputs, numbers, str(path))
        return tensor_samples(torch.from_numpy(inputs.astype(np.float32)), numbers, str(path))

    parts = {part: samples(*pair) for part, pair in arrays.items()}
    main = parts.pop(next(iter(parts)))
    test = parts.pop("test", None) or parts.pop("val", None)
    named = None if classes is None else tuple(classes.tolist())
    return Data(str(path), "images" if images else "arrays", main, parts.get("val"), test, named)


def _claimed_bytes(archive: ZipFile, name: str) -> int:
    """Return the size that an array's header claims, which NumPy allocates before it reads any of the array."""
    with archive.open(name) as stream:
        if stream.read(6) != np.lib.format.MAGIC_PREFIX:
            return 0
        oldest = stream.read(2) == bytes([1, 0])
        read_header = np.lib.format.read_array_header_1_0 if oldest else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    return int(math.prod(max(abs(size), 1) for size in shape) * max(dtype.itemsize, 1))


def _keys_of_part(keys: dict[str, str], part: str) -> tuple[str, str] | None:
    def find(stems: tuple[str, ...]) -> str | None:
        forms = ("{stem}_{part}", "{part}_{stem}") if part else ("{stem}",)
        spellings = (form.format(stem=stem, part=part) for stem in stems for form in forms)
        return next((keys[spelling] for spelling in spellings if spelling in keys), None)

    inputs = find(INPUT_KEYS)
    labels = find(LABEL_KEYS)
    return (inputs, labels) if inputs and labels else None


def read_npy_pair(path: Path) -> Data | None:
    """Read NAME_data.npy with NAME_labels.npy, as CIFAR-10.1 has them. `path` is either file, or their folder."""
    suffixes = ("_data.npy", "_labels.npy")
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    stems = sorted({file.name.removesuffix(end) for file in files for end in suffixes if file.name.endswith(end)})
    if not stems:
        return None
    if len(stems) > 1:
        raise PrunelabError(f"{path} holds several sets: {listing(stems)}. Name the _data.npy file of one.")
    inputs, labels = (mapped_array(files[0].with_name(stems[0] + end)) for end in suffixes)
    if inputs.ndim not in (3, 4) or inputs.dtype.kind not in "biuf":
        raise PrunelabError(f"{stems[0]}_data.npy has shape {inputs.shape} and type {inputs.dtype}, so is not images.")
    return Data(str(path), "images", image_samples(inputs, np.array(labels), str(path)))


def mapped_array(path: Path) -> np.ndarray:
    """Memory-map a .npy file."""
    with explained(f"Cannot read {path}", "It is missing, truncated or not a plain .npy array."):
        array: np.ndarray = np.lib.format.open_memmap(path, "r")
    if not array.size:
        raise PrunelabError(f"{path} holds an empty array.")
    return array
