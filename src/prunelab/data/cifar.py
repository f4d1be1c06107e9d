"""CIFAR-10 and CIFAR-100, in the binary and the Python layout."""

from pathlib import Path

import numpy as np

from prunelab.data.arrays import image_samples
from prunelab.data.cifar_pickle import text_of, unpickle
from prunelab.data.dataset import Data
from prunelab.data.samples import Samples
from prunelab.errors import PrunelabError, explained

PIXELS = 3 * 32 * 32
AGAIN = "Download it again."


def read_cifar(folder: Path) -> Data | None:
    if batches := sorted(folder.glob("data_batch_?.bin")) or sorted(folder.glob("data_batch_?")):
        suffix = batches[0].suffix
        train = [folder / f"data_batch_{i}{suffix}" for i in range(1, int(batches[-1].stem[-1]) + 1)]
        test = folder / f"test_batch{suffix}"
        names, label_bytes = folder / ("batches.meta.txt" if suffix else "batches.meta"), 1
    elif (folder / "train.bin").is_file():
        train, test = [folder / "train.bin"], folder / "test.bin"
        names, label_bytes = folder / "fine_label_names.txt", 2
    elif (folder / "train").is_file():
        train, test = [folder / "train"], folder / "test"
        names, label_bytes = folder / "meta", 2
    else:
        return None
    classes = _class_names(names) if names.exists() else None
    parts = _read(train, label_bytes), _read([test], label_bytes)
    if classes and max(int(part.labels.max()) for part in parts) >= len(classes):
        raise PrunelabError(f"{folder} has labels beyond the {len(classes)} names in {names.name}. {AGAIN}")
    return Data(str(folder), "images", parts[0], test=parts[1], classes=classes)


def _read(files: list[Path], label_bytes: int) -> Samples:
    pixels, labels = [], []
    for file in files:
        with explained(f"Cannot read the CIFAR batch {file}", AGAIN):
            if file.suffix == ".bin":
                size, record = file.stat().st_size, label_bytes + PIXELS
                if size == 0 or size % record:
                    raise ValueError(f"it is truncated; {size:,} bytes are not whole records of {record:,}")
                records = np.fromfile(file, np.uint8).reshape(-1, record)
                images, numbers = records[:, label_bytes:], records[:, label_bytes - 1]
            else:
                batch = unpickle(file)
                images, numbers = batch["data"].array, batch["labels" if label_bytes == 1 else "fine_labels"]
            pixels.append(images.reshape(-1, 3, 32, 32))
            labels.append(np.fromiter(numbers, np.int64))
    return image_samples(np.concatenate(pixels), np.concatenate(labels), str(files[0]))


def _class_names(file: Path) -> tuple[str, ...]:
    with explained(f"Cannot read the class names in {file}", AGAIN):
        if file.suffix == ".txt":
            return tuple(file.read_text("utf-8-sig").split())
        meta = unpickle(file)
        return tuple(text_of(name) for name in meta.get("label_names") or meta["fine_label_names"])
