"""Finding identical inputs, by a 64-bit digest of each. A seed's split of data with copies depends on these."""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from prunelab.data.batch import Batch
from prunelab.data.batch_stores import ListStore, LoaderStore
from prunelab.data.dataset import DatasetStore, Samples, TensorStore
from prunelab.data.image_files import FolderStore
from prunelab.data.tables.chunks import RowStore
from prunelab.data.texts import TextStore
from prunelab.support.errors import explained

ROWS_AT_ONCE = 256
GLIMPSED_BYTES = 4096


def can_compare(samples: Samples) -> bool:
    """Return whether the inputs have digests. Those of a large Dataset may be too slow to read for that alone."""
    store = samples.store
    if isinstance(store, DatasetStore):
        return store.digests is not None or store.files is not None
    return not isinstance(store, LoaderStore) or store.digests is not None


def copy_sets(samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the samples that have a copy among these, and a number that each set of copies shares."""
    positions = np.arange(len(samples) if can_compare(samples) else 0)
    keys = positions
    for stage in _stages(samples):
        if len(positions):
            _, keys, counts = np.unique(stage(samples.subset(positions)), return_inverse=True, return_counts=True)
            is_shared = counts[keys] > 1
            positions, keys = positions[is_shared], keys[is_shared]
    return positions, keys


def has_copy_in(samples: Samples, others: Samples) -> np.ndarray:
    """Return a mask of the samples whose input is also among the others."""
    positions = np.arange(len(samples) if can_compare(samples) and can_compare(others) else 0)
    for stage in _stages(samples, others):
        if len(positions) and others:
            own, theirs = stage(samples.subset(positions)), stage(others)
            positions, others = positions[np.isin(own, theirs)], others.subset(np.isin(theirs, own))
    found = np.zeros(len(samples), bool)
    found[positions] = bool(others)
    return found


def _stages(*parts: Samples) -> list[Callable[[Samples], np.ndarray]]:
    """Return ever dearer keys that copies share. A file is read whole only if another has its size and its middle."""
    return [_file_sizes, _file_glimpses, input_digests] if all(map(_are_files, parts)) else [input_digests]


def input_digests(samples: Samples) -> np.ndarray:
    """Return the digest of each input: of a file's bytes, a text's letters, a row's features or a tensor's values."""
    store, rows = samples.store, samples.rows.numpy()
    if _are_files(samples):
        return _file_digests(samples, Path.read_bytes)
    if isinstance(store, DatasetStore | LoaderStore):
        assert store.digests is not None
        return np.asarray(store.digests[rows])
    if isinstance(store, TensorStore):
        parts = samples.rows.to(store.inputs.device).split(ROWS_AT_ONCE)
        return np.concatenate([batch_digests(Batch.of(store.inputs[part])) for part in parts])
    if isinstance(store, ListStore):
        return np.asarray(np.concatenate([batch_digests(batch) for batch in store.batches])[rows])
    if isinstance(store, TextStore):
        return _digests(ascii(tuple(store.texts[row])).encode() for row in rows.tolist())
    assert isinstance(store, RowStore)
    return _digests(store.select(rows).row_bytes())


def batch_digests(batch: Batch) -> np.ndarray:
    """Return the digest of each sample's tensors, without the padding that its batch happens to give it."""
    arrays = [_values(tensor) for tensor in batch.tensors if batch.is_batched(tensor)]
    mask = None if batch.mask is None else batch.mask.cpu().numpy()

    def unpadded(array: np.ndarray, row: int) -> bytes:
        is_padded = mask is not None and array.shape[: mask.ndim] == mask.shape
        return bytes((array[row][mask[row]] if mask is not None and is_padded else array[row]).tobytes())

    return _digests(b"".join([unpadded(array, row) for array in arrays]) for row in range(len(batch)))


def _values(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        # Adding zero makes -0.0 and 0.0 the same bytes.
        return (tensor.float() + 0).numpy()
    return (tensor.long() if tensor.dtype in (torch.int16, torch.int32) else tensor).numpy()


def _digests(contents: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join([hashlib.sha256(each).digest()[:8] for each in contents]), "<u8")


def _are_files(samples: Samples) -> bool:
    store = samples.store
    return isinstance(store, FolderStore) or (isinstance(store, DatasetStore) and store.files is not None)


def _paths(samples: Samples) -> list[Path]:
    store, rows = samples.store, samples.rows.tolist()
    if isinstance(store, FolderStore):
        return [store.root / store.files[row] for row in rows]
    assert isinstance(store, DatasetStore)
    assert store.files is not None
    return [Path(store.files[row]) for row in rows]


def _file_sizes(samples: Samples) -> np.ndarray:
    with explained("Cannot read an image", "Remove or replace it."):
        return np.array([path.stat().st_size for path in _paths(samples)])


def _file_glimpses(samples: Samples) -> np.ndarray:
    def middle(path: Path) -> bytes:
        size = path.stat().st_size
        with path.open("rb") as stream:
            stream.seek(size // 2)
            return b"%d " % size + stream.read(GLIMPSED_BYTES)

    return _file_digests(samples, middle)


def _file_digests(samples: Samples, read: Callable[[Path], bytes]) -> np.ndarray:
    paths = _paths(samples)
    parts = [paths[start : start + ROWS_AT_ONCE] for start in range(0, len(paths), ROWS_AT_ONCE)]
    with explained("Cannot read an image", "Remove or replace it."), ThreadPoolExecutor() as pool:
        return np.concatenate(list(pool.map(lambda part: _digests(map(read, part)), parts)))
