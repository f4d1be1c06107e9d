"""An artifact's folder, which is there whole or not at all, and the weights' file in it."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from prunelab.support.errors import PrunelabError, explained
from prunelab.support.files import locked, require_writable
from prunelab.support.output_paths import MANIFEST, WEIGHTS, already_there, report_files, require_apart

__all__ = ["MANIFEST", "WEIGHTS", "check_destination", "checksum", "claimed", "is_artifact", "write_folder"]


def is_artifact(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def check_destination(path: Path, force: bool) -> None:
    """Raise an error unless an artifact can and may be written at `path`."""
    require_writable(path)
    if path.exists():
        if not path.is_dir():
            raise PrunelabError(f"{path} is a file, and an artifact is a folder. Choose another `--out|path`.")
        require_writable(path / MANIFEST)
        if not force and any(path.iterdir()):
            raise already_there(path)


@contextmanager
def claimed(path: Path, force: bool, inputs: Iterable[object] = ()) -> Iterator[None]:
    """Lock an output folder against other runs, and check before the work that it can and may be written."""
    require_apart(path, inputs)
    require_writable(path)
    with locked(_sibling(path, "lock"), path):
        with explained(f"Cannot write {path}"):
            _recover(path.resolve())
        check_destination(path, force)
        yield


def write_folder(path: Path, write: Callable[[Path], None], force: bool) -> None:
    """Replace `path` atomically by a folder that `write` fills. Other files stay, except the old model's report."""
    with claimed(path, force), explained(f"Cannot write {path}"):
        path = path.resolve()
        try:
            scratch = _sibling(path, "new")
            scratch.mkdir()
            write(scratch)
            for file in scratch.iterdir():
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
            for name in (WEIGHTS, MANIFEST):
                if (path / name).is_file():
                    shutil.copymode(path / name, scratch / name)
            if is_artifact(path):
                shutil.copymode(path, scratch)
                path.rename(_sibling(path, "old"))
            if path.exists():
                # The manifest is what makes a folder an artifact, so it comes last.
                for file in sorted(scratch.iterdir(), key=lambda file: file.name == MANIFEST):
                    shutil.move(file, path / file.name)
            else:
                scratch.rename(path)
        finally:
            _recover(path)


def _sibling(path: Path, role: str) -> Path:
    path = path.resolve()
    return path.with_name(f".{path.name}.prunelab-{role}")


def _recover(path: Path) -> None:
    """Finish a replacement or undo it, from wherever an error or a kill stopped it."""
    shutil.rmtree(_sibling(path, "new"), ignore_errors=True)
    old = _sibling(path, "old")
    if not old.exists():
        return
    if not path.exists():
        old.rename(path)
        return
    for file in report_files(old):
        file.unlink(missing_ok=True)
    for part in ("figures", "tables"):
        with suppress(OSError):
            (old / part).rmdir()
    for entry in old.iterdir():
        if entry.name not in (WEIGHTS, MANIFEST) and not (path / entry.name).exists():
            entry.rename(path / entry.name)
    shutil.rmtree(old)


# Reading and writing model.safetensors. A tensor that is mostly zeros is stored as a bit mask and its other values.

MASK, VALUES = ":mask", ":values"
MOST_DENSITY = 0.6
FEWEST_ELEMENTS = 256


def write_tensors(state: Mapping[str, Tensor], path: Path) -> None:
    tensors, sparse = {}, {}
    for key, original in state.items():
        # A copy, because safetensors refuses tensors that share memory, as tied weights do.
        tensor = original.to("cpu", copy=True, memory_format=torch.contiguous_format)
        size = tensor.numel()
        if tensor.ndim > 1 and size >= FEWEST_ELEMENTS and tensor.count_nonzero() < MOST_DENSITY * size:
            sparse[key], kept = list(tensor.shape), tensor != 0
            tensors[key + MASK], tensors[key + VALUES] = torch.from_numpy(np.packbits(kept.numpy())), tensor[kept]
        else:
            tensors[key] = tensor
    save_file(tensors, path, {"sparse": json.dumps(sparse)} if sparse else None)


def stored_keys(path: Path) -> set[str]:
    with safe_open(path, "pt") as file:
        return {key.removesuffix(MASK).removesuffix(VALUES) for key in list(file.keys())}


def read_tensors(path: Path, check: Callable[[dict[str, tuple[int, ...]]], None]) -> dict[str, Tensor]:
    """Read the tensors, all as dense ones. `check` is given the header's shapes before anything is allocated."""
    with safe_open(path, "pt") as file:
        sparse = {key: tuple(shape) for key, shape in json.loads((file.metadata() or {}).get("sparse", "{}")).items()}
        dense = set(file.keys()) - {key + part for key in sparse for part in (MASK, VALUES)}
        check({key: tuple(file.get_slice(key).get_shape()) for key in sorted(dense)} | sparse)
        # Cloned, so that the model does not depend on a mapping of the file.
        tensors = {key: file.get_tensor(key).clone() for key in dense}
        for key, shape in sparse.items():
            mask, values = file.get_tensor(key + MASK), file.get_tensor(key + VALUES)
            if len(mask) != math.ceil(math.prod(shape) / 8):
                raise ValueError(f"the mask of {key} does not have its shape")
            kept = torch.from_numpy(np.unpackbits(mask.numpy(), count=math.prod(shape))).bool().view(shape)
            tensors[key] = values.new_zeros(shape).index_put_((kept,), values)
    return tensors
